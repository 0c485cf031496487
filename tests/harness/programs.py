"""Other people's servers, which tests/run installs, run for the length of a test."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping

import requests

from harness.cache import CACHE
from harness.server import PATIENCE, wait_until


def find(name: str) -> str | None:
    return shutil.which(name, path=f"{CACHE / 'conda/bin'}:{CACHE / 'linters/bin'}:{os.environ['PATH']}:/usr/sbin")


def program(name: str) -> str:
    path = find(name)
    assert path, f"{name} is not installed; tests/run installs it"
    return path


def status(url: str) -> int | None:
    try:
        return requests.get(url, timeout=PATIENCE).status_code
    except requests.ConnectionError:
        return None


@contextlib.contextmanager
def running(*command: object, ready: str, env: Mapping[str, str] | None = None) -> Iterator[None]:
    """Runs `command` for as long as the block, which begins once the URL `ready` answers 200."""
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(list(map(str, command)), env=os.environ | dict(env or {}), stdout=log, stderr=log)
        try:
            wait_until(lambda: process.poll() is not None or status(ready) == 200, f"{command[0]} is ready")
            assert process.poll() is None, f"{command[0]} exited with {process.returncode}"
            yield
        finally:
            process.kill()
            process.wait()
            log.seek(0)
            print(log.read())  # pytest shows it if the test failed.
