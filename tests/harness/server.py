"""A real `sublet` process on free loopback ports."""

import atexit
import functools
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import psutil
import requests

from harness.cache import ROOT
from harness.chat import Json, Reply, chat_body, events

T = TypeVar("T")
# Only a hang should reach this, also on a busy machine.
PATIENCE = 240


def wait_until(check: Callable[[], T | None], what: str, seconds: float = PATIENCE) -> T:
    """Polls until `check` gives something true, and returns that."""
    deadline = time.monotonic() + seconds
    while not (found := check()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s until {what}")
        time.sleep(0.05)
    return found


@functools.cache
def scratch_folder() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="sublet-tests-"))
    atexit.register(shutil.rmtree, folder)
    return folder


@functools.cache
def binary() -> Path:
    """A private copy of the binary and its libraries, so that a build during the run changes nothing."""
    built = Path(os.environ.get("SUBLET_BIN") or ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release/sublet")
    for library in built.parent.glob("lib*.so*"):
        if library.exists():
            (scratch_folder() / library.name).symlink_to(library.resolve())
    return Path(shutil.copy(built, scratch_folder() / "sublet"))


def environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    """The caller's environment without what would configure the server, with the arena poisoned and no plan kept."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("LLAMA_", "OTEL_", "HF_", "RUST_LOG"))}
    return inherited | {"SUBLET_POISON_ARENA": "1", "SUBLET_CACHE_DIR": ""} | dict(extra or {})


def reserve_port(port: int = 0) -> int:
    """Leaves a port in TIME_WAIT: for a minute Linux gives it to nobody else, but a server may listen on it."""
    with socket.create_server(("127.0.0.1", port)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()
        reserved: int = listener.getsockname()[1]
        return reserved


def free_ports(count: int) -> list[int]:
    return [reserve_port() for _ in range(count)]


def free_port_pair() -> tuple[int, int]:
    """Two ports in a row. Only binding shows that the second is free: an outgoing connection may hold it."""

    def attempt() -> tuple[int, int] | None:
        port = reserve_port()
        try:
            return port, reserve_port(port + 1)
        except (OSError, OverflowError):
            return None

    return wait_until(attempt, "two ports in a row are free")


def run_sublet(*arguments: object, env: Mapping[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    """Runs a command that is expected to end by itself."""
    command = [str(binary()), *map(str, arguments)]
    return subprocess.run(command, env=environment(env), capture_output=True, text=True, timeout=PATIENCE)


class Server:
    """Starts at once. As a context manager it waits for health on entry, and stops on exit.

    `under` is a command that ends by executing its last arguments, as `nice` does.
    """

    def __init__(
        self, *flags: object, env: Mapping[str, str] | None = None, port: int = 0, under: Sequence[object] = ()
    ) -> None:
        self.port, self.grpc_port = port or reserve_port(), reserve_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.grpc_address = f"127.0.0.1:{self.grpc_port}"
        command = [*under, binary(), *flags, "--port", self.port, "--grpc-port", self.grpc_port]
        with tempfile.NamedTemporaryFile(dir=scratch_folder(), suffix=".log", delete=False) as log:
            self.log_path = Path(log.name)
            self.process = subprocess.Popen(
                list(map(str, command)), env=environment(env), stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def __enter__(self) -> Self:
        try:
            self.wait_healthy()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def health(self) -> int | None:
        """The status of /health, or None if nothing answers."""
        try:
            return self.get("/health").status_code
        except requests.ConnectionError:
            return None

    def wait_healthy(self) -> None:
        def healthy() -> bool:
            if self.process.poll() is not None:
                raise RuntimeError(f"sublet exited with {self.process.returncode}:\n{self.log}")
            return self.health() == 200

        wait_until(healthy, "the server is healthy")

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(60)
        except subprocess.TimeoutExpired:
            self.process.kill()
            raise

    def services(self) -> dict[str, psutil.Process]:
        """The launcher's living children, by subcommand."""
        found = {}
        for child in psutil.Process(self.process.pid).children():
            try:
                if len(command := child.cmdline()) > 1:
                    found[command[1]] = child
            except psutil.NoSuchProcess:
                continue
        return found

    def pid(self, service: str) -> int:
        return wait_until(lambda: self.services().get(service), f"the {service} runs").pid

    def get(self, path: str, **options: Any) -> requests.Response:
        return requests.get(self.url + path, timeout=PATIENCE, **options)

    def post(self, path: str, body: object = None, **options: Any) -> requests.Response:
        return requests.post(self.url + path, json=body, timeout=PATIENCE, **options)

    def try_chat(self, messages: str | list[Json], **fields: Any) -> requests.Response:
        """The response to `chat_body(...)`, whatever its status. A stream is left unread."""
        return self.post("/v1/chat/completions", chat_body(messages, **fields), stream=bool(fields.get("stream")))

    def chat(self, messages: str | list[Json], **fields: Any) -> Reply:
        response = self.try_chat(messages, **fields)
        assert response.status_code == 200, response.text
        return Reply.of(response.json())

    def chunks(self, messages: str | list[Json], **fields: Any) -> list[Json]:
        """The chunks of a streamed reply that ended well, usage included."""
        with self.try_chat(
            messages, **{"stream": True, "stream_options": {"include_usage": True}} | fields
        ) as response:
            assert response.status_code == 200, response.text
            *chunks, last = events(response)
        assert last == "[DONE]", last
        return [chunk for chunk in chunks if isinstance(chunk, dict)]

    def stream(self, messages: str | list[Json], **fields: Any) -> Reply:
        return Reply.of_chunks(self.chunks(messages, **fields))
