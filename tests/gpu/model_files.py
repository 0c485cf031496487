"""The synthetic models' files: written ahead of need as far as there is room, and never while a clock runs."""

import shutil
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil

from models.shaped import MIXES

# What writes each model: for a card, and for a rehearsal on the CPU. Then the GB that the first takes. The slice is
# Qwen3.6-35B-A3B at full width with four layers, whose output depends on its context. The tiny one is the CPU tests'.
TINY = "shaped --tiny --residual-gain 1 --draft-dims 32"
MODELS = {
    "slice": ("shaped --layers 4 --residual-gain 1 --mixed-experts", TINY, 4),
    "formats": ("shaped --layers 16 --mixed-experts --hollow --only model", TINY, 0),
    "tiny": (TINY, TINY, 0),
    "tower": (f"{TINY} --large-encoder", TINY, 2),
    "qwen": ("shaped", "shaped --tiny --shuffled", 19),
    "dense": ("shaped --dense --merged --hollow", "shaped --tiny --dense --merged --hollow", 1),
    "dense-Q4_K_M": ("shaped --dense --mix Q4_K_M --only model", "shaped --small --dense --mix Q4_K_M --shuffled", 18),
    "qwen4": ("qwen4", "qwen4 --tiny", 31),
    "deep-qwen4": ("qwen4 --small --layers 32 --large-encoder --residual-gain 0.3", "qwen4 --tiny", 2),
    "small-qwen4": ("qwen4 --small --residual-gain 0.5", "qwen4 --tiny --residual-gain 0.5", 0),
    "gemma": ("gemma", "gemma --small", 16),
}
MODELS |= {
    mix: (f"shaped --mix {mix} --only model", f"shaped --mix {mix} --small --shuffled", size)
    for mix, size in zip(MIXES, (23, 19, 14, 13, 12, 23, 22, 21, 38), strict=True)
}
# The folder may be in RAM, which the writers and the servers need too.
MOST_GB = 95


class ModelFiles:
    def __init__(self, work: Path, on_cpu: bool) -> None:
        self.work, self.on_cpu = work, on_cpu
        self.waiting: list[str] = []
        self.writers: dict[str, list[psutil.Popen]] = {}
        self.room = min(MOST_GB, shutil.disk_usage(work).free / 1e9 + self.taken())
        # It deletes, and then fills the room that has come free.
        self.cleaner = ThreadPoolExecutor(1)

    def is_whole(self, name: str) -> bool:
        return (self.work / name / "whole").exists()

    def taken(self) -> int:
        return sum(size for name, (*_, size) in MODELS.items() if name in self.writers or self.is_whole(name))

    def order(self, names: Iterable[str]) -> None:
        """In the order of need. Those from an earlier run stay."""
        self.waiting = [name for name in dict.fromkeys(names) if not self.is_whole(name)]
        self.write_ahead()

    def write_ahead(self) -> None:
        while self.waiting and self.taken() + MODELS[self.waiting[0]][2] <= self.room:
            self.write(self.waiting[0])

    def write(self, name: str) -> None:
        self.waiting.remove(name)
        on_card, on_cpu, _ = MODELS[name]
        script, *options = (on_cpu if self.on_cpu else on_card).split()
        command = ["nice", sys.executable, "-m", f"models.{script}", str(self.work / name), *options]
        has_two_files = script != "gemma" and "--only" not in options
        shares = [["--only", "model"], ["--only", "mmproj"]] if has_two_files else [[]]
        self.writers[name] = [psutil.Popen([*command, *share]) for share in shares]

    def settle(self) -> None:
        self.cleaner.submit(lambda: None).result()

    def folder(self, name: str) -> Path:
        """Once it is written."""
        if name not in self.writers:
            self.settle()
        if name in self.waiting:
            self.write(name)
        if any([writer.wait() for writer in self.writers.get(name, [])]):
            raise RuntimeError(f"the model {name} could not be written")
        (self.work / name / "whole").touch()
        return self.work / name

    def discard(self, name: str) -> None:
        def delete() -> None:
            shutil.rmtree(self.work / name, ignore_errors=True)
            self.writers.pop(name, None)
            self.write_ahead()

        self.cleaner.submit(delete)

    def running(self) -> list[psutil.Popen]:
        self.settle()
        return [writer for writers in self.writers.values() for writer in writers if writer.poll() is None]

    @contextmanager
    def paused(self) -> Iterator[None]:
        writers = self.running()
        for writer in writers:
            writer.suspend()
        try:
            yield
        finally:
            for writer in writers:
                writer.resume()

    def close(self) -> None:
        """Leaves only whole models."""
        for writer in self.running():
            writer.kill()
        for name, writers in self.writers.items():
            if any([writer.wait() for writer in writers]):
                shutil.rmtree(self.work / name, ignore_errors=True)
            else:
                (self.work / name / "whole").touch()
