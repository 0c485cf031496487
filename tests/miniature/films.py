"""The frames of the videos in videos.json, which the oracle and the tests both draw."""

from random import Random
from typing import Any

from PIL import Image, ImageDraw

COLOURS = [(220, 30, 30), (30, 160, 50), (30, 60, 220), (235, 205, 20), (150, 40, 180), (20, 20, 20)]


def frame(number: int, width: int, height: int) -> Image.Image:
    """A square and a ring. No two frames are alike, so a wrong one shows."""
    rng, picture = Random(number), Image.new("RGB", (width, height), (240, 240, 235))
    draw = ImageDraw.Draw(picture)
    for shape, colour in zip((draw.rectangle, draw.ellipse), rng.sample(COLOURS, 2), strict=True):
        x, y = rng.randrange(width - 28), rng.randrange(height - 28)
        shape((x, y, x + 28, y + 28), outline=colour, width=15 if shape == draw.rectangle else 6)
    return picture


def frames(case: dict[str, Any]) -> list[Image.Image]:
    numbers = list(range(case["frames"]))
    if case.get("swapped"):
        numbers[-2:] = numbers[:-3:-1]
    return [frame(number, *case["size"]) for number in numbers]
