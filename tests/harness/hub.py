"""A stand-in for the Hugging Face hub, on loopback: a repository's listing, and files behind a redirect."""

import hashlib
import json
import threading
from collections.abc import Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

REPO = "someone/model-GGUF"


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


class Hub(ThreadingHTTPServer):
    """Serves `files` as REPO until `close`."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = dict(files)
        self.commit = "a" * 40
        self.token: str | None = None
        # For each download to come, how many bytes are sent before the connection breaks. None is a 403.
        self.faults: list[int | None] = []
        # Each download so far: the file, and the byte that it began at.
        self.downloads: list[tuple[str, int]] = []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    server: Hub

    def do_GET(self) -> None:
        hub = self.server
        resolved = self.path.removeprefix(f"/{REPO}/resolve/main/")
        if self.path.startswith("/storage/"):
            self.send_range(self.path.removeprefix("/storage/"))
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.answer(401)
        elif self.path == f"/api/models/{REPO}/revision/main":
            listing = {"sha": hub.commit, "siblings": [{"rfilename": name} for name in hub.files]}
            self.answer(200, json.dumps(listing).encode())
        elif resolved in hub.files:
            about = {"X-Repo-Commit": hub.commit, "X-Linked-Etag": f'"{digest(hub.files[resolved])}"'}
            self.answer(302, headers=about | {"Location": f"{hub.url}/storage/{resolved}"})
        else:
            self.answer(404)

    def send_range(self, name: str) -> None:
        hub, content = self.server, self.server.files[name]
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        start, end = int(first), int(last or len(content) - 1)
        sent: int | None = len(content)
        if not last:
            hub.downloads.append((name, start))
            sent = hub.faults.pop(0) if hub.faults else sent
        if sent is None or start >= len(content):
            self.answer(403 if sent is None else 416)
        else:
            self.answer(206, content[start : end + 1], {"Content-Range": f"bytes {start}-{end}/{len(content)}"}, sent)

    def answer(
        self, status: int, body: bytes = b"", headers: Mapping[str, str] | None = None, sent: int | None = None
    ) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:sent])

    def log_message(self, format: str, *args: Any) -> None:
        pass
