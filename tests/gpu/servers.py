"""Starts Sublet and llama-server, and talks to them, with nothing but the standard library."""

import base64
import json
import os
import random
import socket
import struct
import subprocess
import time
import urllib.error
import urllib.request
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

Json = dict[str, Any]
rng = random.Random(0)


def letters(count: int) -> str:
    """Text of one token a letter in the synthetic vocabulary."""
    return "".join(rng.choices("cdefghijklmnopqrstuvwxyz", k=count))


def new_picture(side: int) -> Json:
    """A message part with a striped PNG that no cache has seen."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = b"".join(b"\0" + rng.randbytes(3) * side for _ in range(side))
    header = struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    png = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows, 1)) + chunk(b"IEND", b"")
    return {"type": "image_url", "image_url": {"url": "data:image/png;base64," + base64.b64encode(png).decode()}}


def text(words: str) -> Json:
    return {"type": "text", "text": words}


class StartError(RuntimeError):
    """The server exited before it was healthy."""


class Server:
    """Starts at once. As a context manager it waits for health on entry, and stops on exit."""

    def __init__(self, command: list[str], log: Path, env: Mapping[str, str] | None = None) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.url = f"http://127.0.0.1:{probe.getsockname()[1]}"
        self.log = log
        ports = ["--port", self.url.rpartition(":")[2]]
        if Path(command[0]).name == "sublet":
            with socket.create_server(("127.0.0.1", 0)) as probe:
                ports += ["--grpc-port", str(probe.getsockname()[1])]
        with log.open("a") as output:
            print("\n$", *command, file=output, flush=True)
            self.process = subprocess.Popen(
                command + ports, env=os.environ | dict(env or {}), stdout=output, stderr=output
            )

    def is_healthy(self) -> bool:
        try:
            with urllib.request.urlopen(self.url + "/health", timeout=5):
                return True
        except OSError:
            return False

    def __enter__(self) -> Self:
        deadline = time.monotonic() + 180
        while not self.is_healthy():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.__exit__()
                raise StartError(" | ".join(self.log.read_text(errors="replace").splitlines()[-12:]))
            time.sleep(0.1)
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        try:
            self.process.wait(20)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def get(self, path: str) -> str:
        with urllib.request.urlopen(self.url + path, timeout=10) as response:
            return str(response.read().decode())

    def chat(self, content: str | list[Json], tokens: int, **fields: object) -> Json:
        """The reply, with the client's time in `wall_ms`."""
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": tokens, "temperature": 0, **fields}
        headers = {"content-type": "application/json"}
        request = urllib.request.Request(self.url + "/v1/chat/completions", json.dumps(body).encode(), headers)
        start = time.perf_counter()
        try:
            with urllib.request.urlopen(request, timeout=240) as response:
                reply: Json = json.load(response)
        except urllib.error.HTTPError as refusal:
            raise RuntimeError(f"{refusal.code}: {refusal.read().decode()}") from refusal
        return reply | {"wall_ms": (time.perf_counter() - start) * 1e3}

    def speed(self, tokens: int) -> float:
        """Tokens a second of one greedy reply to a short prompt, by the client's clock."""
        reply = self.chat(letters(20), tokens)
        return float(reply["usage"]["completion_tokens"] / reply["wall_ms"] * 1e3)

    def service(self, name: str) -> int:
        """The pid of one of Sublet's services."""
        for pid in Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text().split():
            if Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")[1:2] == [name.encode()]:
                return int(pid)
        raise LookupError(f"no {name} runs")
