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
# Two seconds of moving shapes under grain, at about the bit rate of a phone. A longer video repeats them.
PIECE = "-f lavfi -i testsrc2=s={}:r=30:d=2 -vf noise=alls=6:allf=t"
CODEC = "-c:v libx264 -preset veryfast -b:v {0} -maxrate {0} -bufsize {0}"
# The file's, the one that Qwen's processor scales it to, and one that gives a picture half of a pair's tokens.
SIZES = "1920x1080", "832x480", "576:352"
# Within the rehearsal's --image-max-tokens, which llama-server does not apply to videos.
SMALL_SIZES = "250x120", "256x128", "128:128"
# A server gets no further run once its runs have taken this long.
ENOUGH_MS = 6000


class Video:
    """Each run has a file with a title of its own, after a text of its own, so that no cache knows it."""

    def __init__(self, rig: Rig, runs: int) -> None:
        self.rig, self.runs, self.tokens = rig, runs, 0
        size, scaled, self.halved = SMALL_SIZES if rig.on_cpu else SIZES
        self.seconds, rate = (4, "300k") if rig.on_cpu else (30, "8M")
        self.piece, self.warm_up = (
            ffmpeg(f"{PIECE.format(it)} {CODEC.format(rate)}", "a.mp4") for it in (size, scaled)
        )

    def ask(self, server: Server, file: bytes, takes_video: bool) -> Json:
        video = {"type": "input_video", "input_video": {"data": base64.b64encode(file).decode()}}
        return server.chat([text(letters(8)), *([video] if takes_video else stills(file, self.halved))], 1)

    def first_token(self, name: str, server: Server) -> dict[str, float]:
        """A short video with frames of the scaled size comes first, and is not counted. Sublet sets the tokens."""
        takes_video = server.get("/props").json()["modalities"].get("video")
        self.ask(server, self.warm_up, takes_video)
        times: list[float] = []
        while len(times) < self.runs and sum(times) < ENOUGH_MS:
            repeat = f"-stream_loop {self.seconds // 2 - 1} -i given -c copy -metadata title={len(times)}"
            reply = self.ask(server, ffmpeg(repeat, "a.mp4", self.piece), takes_video)
            times.append(reply["wall_ms"])
            given = "the video" if takes_video else "PICTURES, since it takes no video"
            self.rig.say(f"{name}, given {given}: {times[-1]:.0f} ms, {reply['timings']}")
        tokens, cached = reply["usage"]["prompt_tokens"], reply["timings"]["cache_n"]
        figures = {"video's first token, ms": median(times), "video's runs": len(times), "video's tokens": tokens}
        if cached > tokens / 100:
            self.rig.failed.append(f"{name} had {cached} of the video's tokens in its cache")
        if name == "sublet":
            self.tokens = tokens
            return figures | {"planned memory, MiB": server.plan()["total"]}
        if abs(tokens - self.tokens) > self.tokens / 20:
            self.rig.failed.append(f"{name} made {tokens} tokens of the video, and Sublet {self.tokens}")
        return figures


def stills(file: bytes, size: str) -> list[Json]:
    """The same frames as pictures."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "given").write_bytes(file)
        command = f"ffmpeg -nostdin -v error -i given -vf fps={FPS},scale={size} -q:v 2 %03d.jpg"
        subprocess.run(command.split(), cwd=folder, check=True)
        return [picture_part(path.read_bytes()) for path in sorted(Path(folder).glob("*.jpg"))]
