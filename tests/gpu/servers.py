"""Starts Sublet and llama-server, and talks to them."""

import json
import os
import random
import re
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import psutil
import requests
from PIL import Image

from gpu.card import MIB
from harness.chat import picture_part, text_part
from harness.server import free_ports

Json = dict[str, Any]
rng = random.Random(0)
text = text_part


def letters(count: int) -> str:
    """Text of one token a letter in the synthetic vocabulary."""
    return "".join(rng.choices("cdefghijklmnopqrstuvwxyz", k=count))


def new_image(width: int, height: int) -> Image.Image:
    """Patches of colour that no cache has seen."""
    columns, rows = width // 32 + 1, height // 32 + 1
    patches = Image.frombytes("RGB", (columns, rows), rng.randbytes(3 * columns * rows))
    return patches.resize((width, height), Image.Resampling.NEAREST)


def new_picture(side: int) -> Json:
    return picture_part(new_image(side, side))


class Server:
    """Starts at once. As a context manager it waits for health on entry, and stops on exit."""

    def __init__(self, program: Path, flags: str, log: Path, env: Mapping[str, str] | None = None) -> None:
        port, grpc_port = free_ports(2)
        self.url, self.log = f"http://127.0.0.1:{port}", log
        ports = f"--port {port}" + f" --grpc-port {grpc_port}" * (program.name == "sublet")
        # Each program has its own build of ggml beside it.
        libraries = {"LD_LIBRARY_PATH": f"{program.parent}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")}
        with log.open("w") as output:
            print("$", program, flags, file=output, flush=True)
            command = [str(program), *flags.split(), *ports.split()]
            env = os.environ | libraries | dict(env or {})
            self.process = subprocess.Popen(command, env=env, stdout=output, stderr=output)

    def is_healthy(self) -> bool:
        try:
            return requests.get(self.url + "/health", timeout=5).ok
        except requests.RequestException:
            return False

    def healthy(self) -> Self:
        deadline = time.monotonic() + 120
        while not self.is_healthy():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError("\n".join(["no start:", *self.log.read_text(errors="replace").splitlines()[-12:]]))
            time.sleep(0.03)
        return self

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def __enter__(self) -> Self:
        return self.healthy()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def get(self, path: str) -> requests.Response:
        return requests.get(self.url + path, timeout=10)

    def post(self, path: str, body: Json) -> Json:
        """The answer, with the client's time in `wall_ms`."""
        request = requests.Request("POST", self.url + path, json=body).prepare()
        start = time.perf_counter()
        with requests.Session() as session:
            response = session.send(request, timeout=120)
        if not response.ok:
            raise RuntimeError(f"{response.status_code}: {response.text}")
        reply: Json = response.json()
        return reply | {"wall_ms": (time.perf_counter() - start) * 1e3}

    def plan(self) -> Json:
        """What Sublet means to take, in MiB. It needs --metrics."""
        owners = re.findall(r'^sublet_memory_bytes\{owner="(\w+)"\} (\S+)', self.get("/metrics").text, re.MULTILINE)
        mib = {owner: round(float(size) / MIB) for owner, size in owners}
        context = self.get("/props").json()["default_generation_settings"]["n_ctx"]
        return {"context": context, "total": sum(mib.values())} | mib

    def chat(self, content: str | list[Json], tokens: int, earlier: list[Json] | None = None, **fields: object) -> Json:
        """The greedy reply."""
        messages = [*(earlier or []), {"role": "user", "content": content}]
        return self.post(
            "/v1/chat/completions", {"messages": messages, "max_tokens": tokens, "temperature": 0} | fields
        )

    def speed(self, content: str, tokens: int, **fields: object) -> float:
        """Of a streamed reply, in tokens a second from its first token to its last."""
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": tokens, "temperature": 0} | fields
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        with requests.post(self.url + "/v1/chat/completions", json=body, stream=True, timeout=120) as response:
            response.raise_for_status()
            lines = [(time.perf_counter(), line) for line in response.iter_lines(None)]
        events = [(at, json.loads(line[5:])) for at, line in lines if line.startswith(b"data: {")]
        times = [at for at, event in events if any(choice["delta"].get("content") for choice in event["choices"])]
        return float((events[-1][1]["usage"]["completion_tokens"] - 1) / (times[-1] - times[0]))

    def service(self, name: str) -> psutil.Process:
        """One of Sublet's services."""
        return next(child for child in psutil.Process(self.process.pid).children() if child.cmdline()[1:2] == [name])
