"""The programs, files and flags that every part of the GPU benchmark shares."""

import json
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gpu.servers import Json, Server

# The line that users of llama-server's forks have today.
SUBLET_FLAGS = (
    "--mmproj-gpu-swap --spec-type draft-mtp --spec-draft-n-max 3 --cache-type-k q4_0 --cache-type-v q4_0"
    " --parallel 1 --flash-attn on --jinja"
)
PEER_FLAGS = (
    "-c 262144 -ctk q4_0 -ctv q4_0 -fa on -ngl 99 --fit off --spec-type draft-mtp --spec-draft-n-max 3"
    " -ctkd q4_0 -ctvd q4_0"
)
# With 80 GB free the plan would keep the encoder resident, and there would be no lease to measure.
LEASE = "--mmproj-mode lease"
POISON = {"SUBLET_POISON_ARENA": "1"}


@dataclass
class Rig:
    sublet_path: Path
    peer_path: Path
    models: Path
    out: Path
    peer_micro_batches: list[int]
    log: str = "sublet.log"

    def files(self, vision: bool = True) -> list[str]:
        mmproj = ["--mmproj", str(self.models / "mmproj.gguf")] if vision else []
        return ["--model", str(self.models / "model.gguf"), *mmproj]

    def sublet(self, flags: str, vision: bool = True, env: Mapping[str, str] | None = None) -> Server:
        return Server([str(self.sublet_path), *self.files(vision), *flags.split()], self.out / self.log, env)

    def peer(self, flags: str, env: Mapping[str, str] | None = None) -> Server:
        return self.fitting_peer(f"{PEER_FLAGS} {flags}", env)

    def fitting_peer(self, flags: str, env: Mapping[str, str] | None = None) -> Server:
        """llama-server with these flags alone, so that by default it fits the card by itself."""
        return Server([str(self.peer_path), *self.files(), *flags.split()], self.out / "peer.log", env)

    def bench(self, servers: list[Server], flags: str) -> Json:
        command = [str(self.sublet_path), "bench", *(server.url for server in servers), "--json", *flags.split()]
        result: Json = json.loads(subprocess.check_output(command, text=True))
        return result
