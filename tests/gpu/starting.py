"""The time from a start to health, and that of a switch to another model and back to a long conversation."""

import re
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psutil

from gpu.disk import drop_from_page_cache
from gpu.rig import Rig
from gpu.servers import Json, Server, letters

STEP = re.compile(r"INFO \S+ (.* (?:in [\d.]+.?s|after the plan))$", re.MULTILINE)


@dataclass
class Starts:
    """Each measure adds to `figures`. Nothing else may run on the card meanwhile."""

    rig: Rig
    name: str
    program: Path
    flags: str
    figures: dict[str, float]

    @property
    def kept(self) -> Path:
        return self.rig.work / "start-cache"

    def start(self, flags: str) -> Server:
        env = {"SUBLET_CACHE_DIR": str(self.kept), "LLAMA_CACHE": str(self.kept / "no-models")}
        return self.rig.start(self.program, flags, env)

    def seconds_to_health(self) -> float:
        began, server = time.perf_counter(), self.start(self.flags)
        while not server.is_healthy() and server.process.poll() is None:
            time.sleep(0.01)
        seconds = time.perf_counter() - began
        server.healthy().stop()
        steps = STEP.findall(server.log.read_text(errors="replace"))
        self.rig.say("; ".join([f"{self.name}: healthy after {seconds:.2f} s", *steps]))
        return seconds

    def to_health(self, runs: int) -> None:
        """The first start has no kernels and no plan from an earlier one."""
        shutil.rmtree(self.kept, ignore_errors=True)
        self.figures["first start to healthy, s"] = self.seconds_to_health()
        self.figures["start to healthy, s"] = median(self.seconds_to_health() for _ in range(runs))

    def from_cold_disk(self) -> str | None:
        folder = self.rig.work / "qwen"
        mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
        if max(mounts, key=lambda mount: len(mount.mountpoint)).fstype == "tmpfs":
            return "not measured, since --work is in memory"
        drop_from_page_cache(folder)
        self.figures["start from a cold disk, s"] = self.seconds_to_health()
        return None

    def switch(self, length: int) -> None:
        """The other model is the same file under another name, so that both are of the full size."""
        folder, preset = self.rig.work / "qwen", self.rig.work / "two-models.ini"
        files = f"model = {folder}/model.gguf\nmmproj = {folder}/mmproj.gguf\n"
        preset.write_text(f"[first]\n{files}[other]\n{files}")
        shared = self.flags.removeprefix(self.rig.files("qwen"))
        with self.start(f"--models-preset {preset} --models-max 1 {shared}") as server:
            first = server.chat(question := letters(length), 16, model="first")
            history: list[Json] = [{"role": "user", "content": question}, first["choices"][0]["message"]]
            away, back = server.chat("Hello", 1, model="other"), server.chat(letters(20), 1, history, model="first")
        self.figures["switch away, s"] = away["wall_ms"] / 1e3
        self.figures["switch back, to the first token, s"] = back["wall_ms"] / 1e3
        self.figures["switch away and back, s"] = (away["wall_ms"] + back["wall_ms"]) / 1e3
        self.figures["tokens read on coming back"] = back["timings"]["prompt_n"]
