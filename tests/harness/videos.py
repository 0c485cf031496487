"""Videos for tests, written by FFmpeg, and the parts that carry them."""

import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from harness.chat import Json, text_part
from harness.pictures import data_url

LOSSLESS = "-c:v ffv1 -pix_fmt bgr0"


def ffmpeg(arguments: str, name: str, given: bytes = b"") -> bytes:
    """The file `name` that FFmpeg writes, where `given` is the file `given` in its folder."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "given").write_bytes(given)
        subprocess.run(["ffmpeg", "-nostdin", "-v", "error", *arguments.split(), name], cwd=folder, check=True)
        return Path(folder, name).read_bytes()


def film(frames: Sequence[Image.Image], rate: object = 2, options: str = LOSSLESS, name: str = "a.mkv") -> bytes:
    source = f"-f rawvideo -pix_fmt rgb24 -s {frames[0].width}x{frames[0].height} -r {rate} -i given"
    return ffmpeg(f"{source} {options}", name, b"".join(frame.tobytes() for frame in frames))


def video_part(file: bytes) -> Json:
    return {"type": "video_url", "video_url": {"url": data_url(file, "video/mp4")}}


def watch(file: bytes, question: str = "?") -> list[Json]:
    """A conversation about one video."""
    return [{"role": "user", "content": [video_part(file), text_part(question)]}]
