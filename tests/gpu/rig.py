"""The programs, models and folders that the check and the benchmark share."""

import argparse
import json
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from gpu import card
from gpu.servers import Json, Server

# What writes each model: for a card, and for a rehearsal on the CPU. The slice is Qwen3.6-35B-A3B at full width with
# four layers, whose output depends on its context. The tiny one is that of the CPU's tests.
TINY = "shaped --tiny --residual-gain 1 --draft-dims 32"
MODELS = {
    "slice": ("shaped --layers 4 --residual-gain 1 --mixed-experts", TINY),
    "formats": ("shaped --layers 16 --mixed-experts --hollow", TINY),
    "tiny": (TINY, TINY),
    "qwen": ("shaped", "shaped --tiny"),
    "dense": ("shaped --dense --merged --hollow", "shaped --tiny --dense --merged --hollow"),
    "qwen4": ("qwen4", "qwen4 --tiny"),
    "deep-qwen4": ("qwen4 --small --layers 32 --large-encoder --residual-gain 0.3", "qwen4 --tiny"),
    "small-qwen4": ("qwen4 --small --residual-gain 0.5", "qwen4 --tiny --residual-gain 0.5"),
    "gemma": ("gemma", "gemma --small"),
}


def argument_parser(description: str | None, seconds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--sublet", type=Path, required=True, help="the binary, with libggml-cuda.so beside it")
    parser.add_argument("--cpu", action="store_true", help="rehearse on the CPU, with tiny models")
    work = Path(tempfile.gettempdir()) / "sublet-gpu"
    parser.add_argument("--work", type=Path, default=work, help="where the models and each server's log are kept")
    parser.add_argument("--out", type=Path, help="where the results and the joined logs go; by default the same")
    parser.add_argument("--seconds", type=float, default=seconds, help="the time limit")
    return parser


class Rig:
    def __init__(self, args: argparse.Namespace, name: str) -> None:
        self.sublet_path: Path = args.sublet.absolute()
        self.on_cpu: bool = args.cpu
        self.work: Path = args.work.absolute() / ("cpu" if args.cpu else "card")
        self.out: Path = args.out or self.work
        self.name, self.began, self.meter = name, time.monotonic(), card.Meter(args.cpu)
        self.servers: list[Server] = []
        self.writers: dict[str, list[subprocess.Popen[bytes]]] = {}
        self.results: Json = {"device": "CPU" if args.cpu else card.describe()}
        self.failed: list[str] = []
        for folder in self.work, self.out:
            folder.mkdir(parents=True, exist_ok=True)
        self.say(self.results["device"])

    def say(self, *words: object) -> None:
        print(f"[{time.monotonic() - self.began:3.0f} s]", *words, flush=True)

    def write_models(self, names: Iterable[str]) -> None:
        """Starts on all at once. Those from an earlier run stay."""
        for name in names:
            if not (self.work / name / "whole").exists():
                script, *options = MODELS[name][self.on_cpu].split()
                command = [sys.executable, "-m", f"models.{script}", str(self.work / name), *options]
                shares = [["--only", "model"], ["--only", "mmproj"]] if script in ("shaped", "qwen4") else [[]]
                self.writers[name] = [subprocess.Popen([*command, *share]) for share in shares]

    def files(self, name: str, vision: bool = True) -> str:
        """A model's flags, once it is written."""
        folder = self.work / name
        if any(writer.wait() for writer in self.writers.get(name, [])):
            raise RuntimeError(f"the model {name} could not be written")
        (folder / "whole").touch()
        return f"-m {folder}/model.gguf" + f" --mmproj {folder}/mmproj.gguf" * vision

    @property
    def device_flags(self) -> str:
        return "--device none -t 1" if self.on_cpu else "--device CUDA0"

    def start(self, program: Path, flags: str, env: Mapping[str, str] | None = None) -> Server:
        log = self.work / f"{self.name}-{len(self.servers)}.log"
        self.servers.append(Server(program, f"{flags} {self.device_flags}", log, env))
        return self.servers[-1]

    def sublet(self, flags: str, env: Mapping[str, str] | None = None) -> Server:
        return self.start(self.sublet_path, f"{flags} --metrics", env)

    def attempt(self, name: str, part: Callable[[], object]) -> None:
        """Runs a part and saves what it gives. A failure is noted, and costs no other part."""
        try:
            self.results[name] = part()
            self.say(f"{name}: done", json.dumps(self.results[name])[:600])
        except Exception:
            self.results[name] = {"failed": traceback.format_exc()}
            self.failed.append(name)
            self.say(f"{name}: FAILED\n{traceback.format_exc(limit=-2)[-1800:]}")
        (self.out / f"{self.name}.json").write_text(json.dumps(self.results, indent=1))
        logs = (server.log.read_text(errors="replace")[-300_000:] for server in self.servers)
        (self.out / f"{self.name}.log").write_text("\n".join(logs))

    def stop_servers(self) -> None:
        for server in self.servers:
            server.process.terminate()
        for server in self.servers:
            server.stop()

    def run(self, work: Callable[[], None], seconds: float) -> None:
        """Does the work and exits. At the time limit every server is killed, so that all that is left fails at once."""
        done = threading.Event()

        def watch() -> None:
            if not done.wait(seconds):
                self.failed.append("the time limit")
                while not done.wait(0.2):
                    for server in list(self.servers):
                        server.process.kill()

        threading.Thread(target=watch, daemon=True).start()
        try:
            work()
        finally:
            done.set()
            self.stop_servers()
        self.say(f"FAILED: {', '.join(self.failed)}" if self.failed else "nothing failed")
        sys.exit(bool(self.failed))
