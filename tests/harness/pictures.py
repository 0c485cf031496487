"""Pictures for tests, and their encodings."""

import base64
import io
import random
import struct
import zlib
from typing import Any

from PIL import Image, ImageDraw, ImageFont


def card() -> Image.Image:
    """320x240: red on the left, blue on the right, and a black square in the top left corner."""
    picture = Image.new("RGB", (320, 240), "red")
    picture.paste("blue", (160, 0, 320, 240))
    picture.paste("black", (0, 0, 60, 60))
    return picture


def plain(colour: str | tuple[int, int, int], size: tuple[int, int] = (224, 224)) -> Image.Image:
    return Image.new("RGB", size, colour)


def noise(seed: int, size: tuple[int, int] = (128, 128)) -> Image.Image:
    """A different picture for each seed, so that no cache has seen it."""
    return Image.frombytes("RGB", size, random.Random(seed).randbytes(size[0] * size[1] * 3))


def word(text: str) -> Image.Image:
    """Large black letters on white."""
    picture = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(picture).text((256, 256), text, "black", ImageFont.load_default(120), anchor="mm")
    return picture


def encode(picture: Image.Image, kind: str = "PNG", **options: Any) -> bytes:
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def png_header(width: int, height: int) -> bytes:
    """A PNG that promises this size and holds no pixels."""

    def chunk(content: bytes) -> bytes:
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT" + zlib.compress(b"")) + chunk(b"IEND")


def data_url(picture: Image.Image | bytes, media_type: str = "image/png") -> str:
    content = picture if isinstance(picture, bytes) else encode(picture)
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
