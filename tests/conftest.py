"""Fixtures. `serve` and `serve_small` share servers; a test that kills or counts things starts its own `Server`."""

from collections.abc import Callable, Iterator, Mapping

import pytest

from harness import Server, models, scripted
from harness.pool import Pool

Serve = Callable[..., Server]


@pytest.fixture(scope="session")
def small() -> models.Model:
    return models.small()


@pytest.fixture(scope="session")
def smolvlm() -> models.Model:
    return models.smolvlm()


@pytest.fixture(scope="session")
def small_flags(small: models.Model) -> tuple[str, ...]:
    """The small model at its cheapest. Of a flag given twice the last counts, so tests may add their own."""
    return (*small.flags, "-c", "4096", "-np", "1", "-t", "1", "--image-max-tokens", "64")


@pytest.fixture(scope="session")
def pool() -> Iterator[Pool]:
    pool = Pool()
    yield pool
    pool.trim(0)


@pytest.fixture
def serve(pool: Pool) -> Iterator[Serve]:
    """`serve(*flags, env=None)` is a healthy server, which other tests may have used and may use later."""
    used: dict[Server, int] = {}

    def serve(*flags: object, env: Mapping[str, str] | None = None) -> Server:
        server = pool.get(*flags, env=env)
        used.setdefault(server, len(server.log))
        return server

    yield serve
    for server, start in used.items():
        print(server.log[start:])  # pytest shows it if the test failed.
    pool.trim()


@pytest.fixture
def serve_small(serve: Serve, small_flags: tuple[str, ...]) -> Serve:
    """`serve` with the small model's flags in front."""
    return lambda *flags, env=None: serve(*small_flags, *flags, env=env)


@pytest.fixture
def serve_tiny(serve_small: Serve) -> Serve:
    """`serve_small` with the tiny model's files, for tests of many requests."""
    return lambda *flags, env=None: serve_small(*models.tiny().flags, *flags, env=env)


@pytest.fixture
def server(serve_small: Serve) -> Server:
    """The small model with the lease and MTP on."""
    return serve_small()


@pytest.fixture
def qwen(serve: Serve) -> Server:
    """The scripted model under Qwen3.5's template."""
    return serve(*scripted.flags(scripted.QWEN))


@pytest.fixture
def gemma(serve: Serve) -> Server:
    """The scripted model under Gemma 4's template."""
    return serve(*scripted.flags(scripted.GEMMA))
