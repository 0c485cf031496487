"""The benchmark's part for video: the time to the first token of 30 seconds in 1080p."""

import base64
import subprocess
import tempfile
from pathlib import Path
from statistics import median

from gpu.rig import Rig
from gpu.servers import Json, Server, letters, text
from harness.chat import picture_part
from harness.videos import ffmpeg

FPS = 2
# Moving shapes under grain, at the bit rate of a phone's HEVC.
SOURCE = "-f lavfi -i testsrc2=s={}:r=30:d={} -vf noise=alls=6:allf=t"
CODEC = "-c:v libx264 -preset veryfast -b:v {} -pix_fmt yuv420p"


class Video:
    """Each run has a file with a title of its own, after a text of its own, so that no cache knows it."""

    def __init__(self, rig: Rig, runs: int) -> None:
        self.rig = rig
        size, seconds, rate = ("320x180", 4, "300k") if rig.on_cpu else ("1920x1080", 30, "8M")
        whole = ffmpeg(f"{SOURCE.format(size, seconds)} {CODEC.format(rate)}", "a.mp4")
        self.files = [ffmpeg(f"-i given -c copy -metadata title={run}", "a.mp4", whole) for run in range(runs + 1)]
        self.tokens = 0

    def first_token(self, name: str, server: Server) -> dict[str, float]:
        """The first run is not counted. Sublet has to go first, since it sets the number of tokens."""
        takes_video = server.get("/props").json()["modalities"].get("video")
        replies = []
        for file in self.files:
            video = {"type": "input_video", "input_video": {"data": base64.b64encode(file).decode()}}
            replies.append(server.chat([text(letters(8)), *([video] if takes_video else stills(file))], 1))
        tokens, timings = replies[-1]["usage"]["prompt_tokens"], replies[-1]["timings"]
        self.rig.say(f"{name}, given {'the video' if takes_video else 'PICTURES, since it takes no video'}: {timings}")
        figures = {"first token, ms": median(reply["wall_ms"] for reply in replies[1:]), "prompt, tokens": tokens}
        if timings["cache_n"] > tokens / 100:
            raise AssertionError(f"{name} had {timings['cache_n']} of the video's tokens in its cache")
        if name == "sublet":
            self.tokens = tokens
            return figures | {"planned memory, MiB": server.plan()["total"]}
        if abs(tokens - self.tokens) > self.tokens / 20:
            raise AssertionError(f"{name} made {tokens} tokens of the video, and Sublet {self.tokens}: {figures}")
        return figures


def stills(file: bytes) -> list[Json]:
    """The same frames as pictures, each with half of a pair's tokens."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "given").write_bytes(file)
        command = f"ffmpeg -nostdin -v error -i given -vf fps={FPS},scale=576:352 -q:v 2 %03d.jpg"
        subprocess.run(command.split(), cwd=folder, check=True)
        return [picture_part(path.read_bytes()) for path in sorted(Path(folder).glob("*.jpg"))]
