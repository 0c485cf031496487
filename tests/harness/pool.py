"""Servers shared between tests that ask for the same flags."""

from collections.abc import Mapping

from harness.server import Server

IDLE_SERVERS = 4


class Pool:
    def __init__(self) -> None:
        self.servers: dict[tuple[str, ...], Server] = {}  # Least recently used first.

    def get(self, *flags: object, env: Mapping[str, str] | None = None) -> Server:
        key = (*map(str, flags), *(f"{name}={value}" for name, value in sorted((env or {}).items())))
        server = self.servers.pop(key, None)
        if server is None or server.process.poll() is not None:
            server = Server(*flags, env=env).__enter__()
        self.servers[key] = server
        return server

    def trim(self, keep: int = IDLE_SERVERS) -> None:
        """Stops all but the last used. Only between tests, since a test may hold any number."""
        while len(self.servers) > keep:
            self.servers.pop(next(iter(self.servers))).stop()
