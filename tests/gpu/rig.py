"""The programs, models and folders that the check and the benchmark share."""

import argparse
import json
import os
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path

from gpu import card
from gpu.model_files import ModelFiles
from gpu.servers import Json, Server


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
        # Each command's files have a name of their own.
        self.name = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
        self.began, self.is_late, self.meter = time.monotonic(), False, card.Meter(args.cpu)
        self.servers: list[Server] = []
        self.results: Json = {"device": "CPU" if args.cpu else card.describe()}
        self.failed: list[str] = []
        for folder in self.work, self.out:
            folder.mkdir(parents=True, exist_ok=True)
        self.models = ModelFiles(self.work, args.cpu)
        self.say(self.results["device"])

    def say(self, *words: object) -> None:
        print(f"[{time.monotonic() - self.began:3.0f} s]", *words, flush=True)

    def file(self, ending: str) -> Path:
        return self.out / f"{self.name}{ending}"

    def sized(self, tokens: int) -> int:
        return tokens // 64 if self.on_cpu else tokens

    def files(self, name: str, vision: bool = True) -> str:
        """A model's flags, once it is written."""
        folder = self.models.folder(name)
        return f"-m {folder}/model.gguf" + f" --mmproj {folder}/mmproj.gguf" * vision

    @property
    def device_flags(self) -> str:
        return "--device none -t 1" if self.on_cpu else "--device CUDA0"

    def start(self, program: Path, flags: str, env: Mapping[str, str] | None = None, device: bool = True) -> Server:
        """Without `device` the flags name one."""
        log = self.work / f"{self.name}-server-{len(self.servers)}.log"
        self.servers.append(Server(program, f"{flags} {self.device_flags * device}", log, env))
        return self.servers[-1]

    def sublet(self, flags: str, env: Mapping[str, str] | None = None, device: bool = True) -> Server:
        return self.start(self.sublet_path, f"{flags} --metrics", env, device)

    def attempt(self, name: str, part: Callable[[], object]) -> bool:
        """Runs a part, saves what it gives, and says whether it went well. A failure costs no other part."""
        try:
            self.results[name], went_well = part(), True
            self.say(f"{name}: done", "" if self.results[name] is None else json.dumps(self.results[name])[:600])
        except Exception:
            self.results[name], went_well = {"failed": traceback.format_exc()}, False
            self.failed.append(name)
            self.say(f"{name}: FAILED\n{traceback.format_exc(limit=-2)[-1800:]}")
        self.file(".json").write_text(json.dumps(self.results, indent=1))
        logs = (server.log.read_text(errors="replace")[-300_000:] for server in self.servers)
        self.file(".log").write_text("\n".join(logs))
        return went_well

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
                self.is_late = True
                while not done.wait(0.2):
                    for server in list(self.servers):
                        server.process.kill()

        threading.Thread(target=watch, daemon=True).start()
        try:
            work()
        finally:
            done.set()
            self.stop_servers()
            self.models.close()
        self.say(f"FAILED: {', '.join(self.failed)}" if self.failed else "nothing failed")
        sys.exit(bool(self.failed))
