"""The time from a start to health, and that of a switch to another model and back to a long conversation."""

import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from gpu.disk import drop_from_page_cache, expect_found, folder_on_disk, is_in_memory, steps
from gpu.rig import Rig
from gpu.servers import Json, Server, letters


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
        return self.rig.work / "start-cache" / self.name

    def start(self, flags: str) -> Server:
        env = {"SUBLET_CACHE_DIR": str(self.kept), "LLAMA_CACHE": str(self.kept / "no-models")}
        return self.rig.start(self.program, flags, env)

    def seconds_to_health(self, flags: str) -> float:
        began, server = time.perf_counter(), self.start(flags)
        while not server.is_healthy() and server.process.poll() is None:
            time.sleep(0.01)
        seconds = time.perf_counter() - began
        server.healthy().stop()
        self.rig.say(f"{self.name}: healthy after {seconds:.2f} s;", steps(server))
        return seconds

    def to_health(self, runs: int) -> None:
        """The first of the starts has no kernels and no plan from an earlier one."""
        shutil.rmtree(self.kept, ignore_errors=True)
        self.figures["first start to healthy, s"] = self.seconds_to_health(self.flags)
        self.figures["start to healthy, s"] = median(self.seconds_to_health(self.flags) for _ in range(runs - 1 or 1))

    def from_cold_disk(self) -> None:
        """A start before it makes the plan."""
        models = self.rig.work / "qwen"
        with folder_on_disk(self.rig) as place:
            folder = Path(shutil.copytree(models, f"{place}/qwen")) if is_in_memory(models) else models
            if is_in_memory(folder):
                raise RuntimeError("neither --work nor /var/tmp is on a disk")
            flags = self.flags.replace(str(models), str(folder))
            self.seconds_to_health(flags)
            drop_from_page_cache(folder)
            self.figures["start from a cold disk, s"] = self.seconds_to_health(flags)

    def switch(self, length: int) -> None:
        """The other model is the same file under another name, so that both are of the full size. llama-server's router
        ends a model's process and keeps nothing of it, so it is spared the first reading."""
        folder, preset = self.rig.work / "qwen", self.rig.work / "two-models.ini"
        files = f"model = {folder}/model.gguf\nmmproj = {folder}/mmproj.gguf\n"
        preset.write_text(f"[first]\n{files}[other]\n{files}")
        shared, question = self.flags.removeprefix(self.rig.files("qwen")), letters(length)
        is_sublet = self.program == self.rig.sublet_path
        with self.start(f"--models-preset {preset} --models-max 1 {shared}") as server:
            first = server.chat(question if is_sublet else "Hello", 4, model="first")
            history: list[Json] = [{"role": "user", "content": question}, first["choices"][0]["message"]]
            away, back = server.chat("Hello", 1, model="other"), server.chat(letters(20), 1, history, model="first")
        self.figures["switch away, s"] = away["wall_ms"] / 1e3
        self.figures["switch back, to the first token, s"] = back["wall_ms"] / 1e3
        self.figures["switch away and back, s"] = (away["wall_ms"] + back["wall_ms"]) / 1e3
        self.figures["tokens read on coming back"] = back["timings"]["prompt_n"]
        self.rig.say(f"{self.name}: {self.figures}", steps(server))
        if is_sublet:
            expect_found(back)
