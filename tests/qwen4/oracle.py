"""Write cases.json: requests, and what transformers makes of them with the weights of the tiny Qwen4.

It needs torch, torchvision and transformers 5.27. From tests/: python -m qwen4.oracle
"""

import base64
import hashlib
import io
import json
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw
from torch import Tensor
from transformers import Qwen2VLImageProcessor

from harness import models
from miniature.model import MERGE, PREPROCESSOR
from models.qwen4 import END_TOKEN, IMAGE_TOKEN
from qwen4.restore import VISION_END, VISION_START, restore

DEPTH, TOP, LENGTH = 3, 5, 24
START_TOKEN = 258
PROCESSOR = Qwen2VLImageProcessor(**PREPROCESSOR)
Turn = tuple[str, list[str | Image.Image]]


def drawing(width: int, height: int) -> Image.Image:
    picture = Image.new("RGB", (width, height), "white")
    pen = ImageDraw.Draw(picture)
    for step, colour in enumerate(("red", "navy", "gold", "black")):
        pen.ellipse((step * width // 7, step * 13, width // 2 + step * 29, height - step * 9), colour)
    return picture


def counted(start: int, end: int) -> str:
    return " ".join(str(number * 37 % 1000) for number in range(start, end))


# The indexer picks 64 cells. The first case passes that in its reply, and the others several times over.
TALKS: dict[str, list[Turn]] = {
    "short": [("user", ["Go on counting: 1, 2, 3, 4, 5, 6."])],
    "long": [("user", [counted(0, 70)]), ("assistant", [counted(70, 90)]), ("user", ["Which comes next, and why?"])],
    "pictures": [
        (
            "user",
            [counted(100, 130), drawing(352, 160), "and", drawing(96, 224), "How do they differ? " + counted(0, 9)],
        )
    ],
}


def request(talk: list[Turn]) -> dict[str, Any]:
    def part(given: str | Image.Image) -> dict[str, Any]:
        if isinstance(given, str):
            return {"type": "text", "text": given}
        given.save(file := io.BytesIO(), "PNG", optimize=True)
        return {
            "type": "image_url",
            "image_url": {"url": "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()},
        }

    return {
        "messages": [{"role": role, "content": list(map(part, parts))} for role, parts in talk],
        "max_tokens": LENGTH,
    }


def encode(talk: list[Turn]) -> dict[str, Tensor]:
    """A byte is a token, since no text has the one pair that the vocabulary merges."""
    pictures = [part for _, parts in talk for part in parts if not isinstance(part, str)]
    inputs = dict(PROCESSOR(images=pictures, return_tensors="pt")) if pictures else {}
    counts, tokens = (int(grid.prod()) // MERGE**2 for grid in inputs.get("image_grid_thw", [])), []
    for role, parts in talk:
        tokens += [START_TOKEN, *f"{role}\n".encode()]
        for part in parts:
            tokens += (
                part.encode() if isinstance(part, str) else [VISION_START, *[IMAGE_TOKEN] * next(counts), VISION_END]
            )
        tokens += [END_TOKEN, *b"\n"]
    return {**inputs, "input_ids": torch.tensor([[*tokens, START_TOKEN, *b"assistant\n"]])}


def read(model: Any, inputs: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
    """The logits, and what the head reads: the input embeddings, the positions and the last residual streams."""
    language, seen, model.model.rope_deltas = model.model.language_model, {}, None
    with (
        language.register_forward_pre_hook(lambda _, __, given: seen.update(given), with_kwargs=True),
        language.hyper_connection_mixer.register_forward_pre_hook(lambda _, given: seen.update(streams=given[0])),
    ):
        logits = model(**inputs, mm_token_type_ids=(inputs["input_ids"] == IMAGE_TOKEN).int(), use_cache=False).logits
    if seen["position_ids"] is None:
        seen["position_ids"] = torch.arange(logits.shape[1]).expand(3, 1, -1)
    return logits[0], seen


def foreseen(model: Any, seen: dict[str, Tensor], tokens: Tensor, cell: int) -> int:
    """How many tokens the head drafts rightly after a cell. As in llama.cpp, the first cell has zeros before it."""
    before = torch.nn.functional.pad(seen["streams"], (0, 0, 1, 0))[:, : cell + 1]
    for count, end in enumerate(range(cell + 1, min(cell + 1 + DEPTH, len(tokens)))):
        streams = model.mtp(seen["inputs_embeds"][:, :end], before, seen["position_ids"][-3:, :, :end])[:, -1:]
        if model.lm_head(model.mtp.exit(streams)).argmax() != tokens[end]:
            return count
        before = torch.cat([before, streams], 1)
    return min(DEPTH, len(tokens) - cell - 1)


def solve(model: Any, talk: list[Turn]) -> dict[str, Any]:
    inputs = encode(talk)
    start = inputs["input_ids"].shape[1]
    # Past the reply's end, for the drafts of its last round.
    for _ in range(LENGTH + DEPTH):
        inputs["input_ids"] = torch.cat([inputs["input_ids"], read(model, inputs)[0][-1].argmax().view(1, 1)], 1)
    logits, seen = read(model, inputs)
    best = logits[start - 1 :][:LENGTH].log_softmax(-1).topk(TOP)
    rows = zip(best.indices.tolist(), best.values.double().round(decimals=4).tolist(), strict=True)
    return {
        "prompt_tokens": start,
        "foreseen": [foreseen(model, seen, inputs["input_ids"][0], cell) for cell in range(start, start + LENGTH - 1)],
        "logprobs": [dict(zip(tokens, values, strict=True)) for tokens, values in rows],
        "request": request(talk),
    }


def main() -> None:
    files = models.qwen4()
    model = restore(files.folder)
    cases = ",\n".join(
        f'"{name}": {json.dumps(solve(model, talk), separators=(",", ":"))}' for name, talk in TALKS.items()
    )
    weights = hashlib.sha256(files.model.read_bytes()).hexdigest()
    Path(__file__).with_name("cases.json").write_text(f'{{"weights": "{weights}", "cases": {{\n{cases}\n}}}}\n')


if __name__ == "__main__":
    main()
