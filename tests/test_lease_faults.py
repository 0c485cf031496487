"""An encoder that dies or freezes, at any phase of a lease, harms no reply. The arena is poisoned throughout."""

import http.client
import itertools
import json
import os
import signal
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import psutil
import pytest
from PIL import Image

from harness import Reply, Server, same_result, user, wait_until
from harness.chat import chat_body, events
from harness.pictures import noise
from harness.server import PATIENCE

# Large pictures hold the arena long enough for a signal to arrive meanwhile.
SILENCE_LIMIT = 4
FLAGS = ("-np", "2", "-ub", "256", "--image-max-tokens", "256", "--lease-timeout", SILENCE_LIMIT)
ASKING, HOLDING, RELEASED = "asking for the arena", "holding the arena", "released the arena"
KILLING = "killing it"
STORY = {"messages": "Tell a story.", "max_tokens": 200}
seeds = itertools.count(5000)


@pytest.fixture
def victim(small_flags) -> Iterator[Server]:
    with Server(*small_flags, *FLAGS, env={"SUBLET_LOG": "info,sublet_encoder=debug"}) as server:
        yield server
        print(server.log)  # pytest shows it if the test failed.


@pytest.fixture
def quiet(serve_small) -> Server:
    return serve_small(*FLAGS, "--mmproj-mode", "resident")


@pytest.fixture
def clients() -> Iterator[ThreadPoolExecutor]:
    with ThreadPoolExecutor() as clients:
        yield clients


def new_picture() -> Image.Image:
    return noise(next(seeds), (512, 512))


def ask(server: Server, picture: Image.Image) -> Reply:
    return server.chat([user("What is this?", picture)], max_tokens=4)


class Log:
    """What a server logs from now on."""

    def __init__(self, server: Server) -> None:
        self.server, self.start = server, len(server.log)

    def count(self, words: str) -> int:
        return self.server.log[self.start :].count(words)

    def freeze_at(self, words: str, service: str, occurrence: int = 1) -> psutil.Process:
        """Stops the service as soon as `words` are logged."""
        deadline = time.monotonic() + PATIENCE
        process = self.server.services().get(service)
        while self.count(words) < occurrence:
            assert time.monotonic() < deadline, f"nobody logged {words!r}"
            if process is None or not process.is_running():
                process = self.server.services().get(service)
            time.sleep(0.001)
        assert process is not None
        freeze(process)
        return process


def freeze(process: psutil.Process) -> None:
    process.suspend()
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED, "the process has stopped")


def running_story(server: Server, clients: ThreadPoolExecutor) -> Future[Reply]:
    """A long text reply whose first tokens have arrived."""
    chunks = events(server.try_chat(**STORY, stream=True, stream_options={"include_usage": True}))
    first = list(itertools.islice(chunks, 3))
    return clients.submit(lambda: Reply.of_chunks([c for c in [*first, *chunks] if isinstance(c, dict)]))


def arenas(process: psutil.Process) -> set[int]:
    """The inodes of the arenas that the process has mapped."""
    with open(f"/proc/{process.pid}/maps") as maps:
        return {int(line.split()[4]) for line in maps if "sublet-arena" in line}


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_a_fault_under_the_lease_costs_only_a_retry(victim, quiet, clients, fault):
    log, picture = Log(victim), new_picture()
    story = running_story(victim, clients)
    answer = clients.submit(ask, victim, picture)
    encoder = log.freeze_at(HOLDING, "encoder")
    assert (log.count(RELEASED), story.done()) == (0, False), "the fault came too late"
    if fault == "killed":
        encoder.kill()
    assert same_result(story.result(), quiet.chat(**STORY))
    assert same_result(answer.result(), ask(quiet, picture))
    assert not encoder.is_running()
    assert log.count(KILLING) == (fault == "frozen")
    assert answer.result().drafted > 0


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_a_fault_while_waiting_for_the_lease_costs_only_a_retry(victim, quiet, clients, fault):
    # The decoder lends between two steps, and each step of this prompt takes long.
    long_prompt = f"{fault} " + "Once upon a time. " * 50
    log, picture = Log(victim), new_picture()
    text = clients.submit(victim.chat, long_prompt)
    answer = clients.submit(ask, victim, picture)
    encoder = log.freeze_at(ASKING, "encoder")
    assert log.count(HOLDING) == 0, "the fault came too late"
    if fault == "killed":
        encoder.kill()
    assert same_result(text.result(), quiet.chat(long_prompt))
    assert same_result(answer.result(), ask(quiet, picture))
    assert not encoder.is_running()


def test_an_encoder_killed_between_leases_is_replaced_unnoticed(victim, quiet, clients):
    ask(victim, new_picture())
    story, encoder = running_story(victim, clients), victim.services()["encoder"]
    encoder.kill()
    assert same_result(story.result(), quiet.chat(**STORY))
    wait_until(lambda: not encoder.is_running() and victim.health() == 200, "the encoder is replaced")
    picture = new_picture()
    assert same_result(ask(victim, picture), ask(quiet, picture))


def test_an_encoder_frozen_between_leases_holds_up_no_text(victim, quiet, clients):
    encoder, picture = victim.services()["encoder"], new_picture()
    freeze(encoder)
    try:
        answer = clients.submit(ask, victim, picture)
        text = victim.chat("Hello")
    finally:
        encoder.resume()
    assert same_result(text, quiet.chat("Hello"))
    assert same_result(answer.result(), ask(quiet, picture))


def test_the_decoder_waits_for_a_frozen_holder_that_wakes_before_the_deadline(victim, quiet, clients):
    log, picture = Log(victim), new_picture()
    answer = clients.submit(ask, victim, picture)
    encoder = log.freeze_at(HOLDING, "encoder")
    try:
        text = clients.submit(victim.chat, "Hello", max_tokens=1)
        with pytest.raises(TimeoutError):
            text.result(timeout=1)
    finally:
        encoder.resume()
    assert same_result(answer.result(), ask(quiet, picture))
    assert same_result(text.result(), quiet.chat("Hello", max_tokens=1))
    assert log.count(HOLDING) == 1


def test_stopping_the_whole_server_past_the_deadline_kills_nobody(victim, quiet, clients):
    log, picture, decoder = Log(victim), new_picture(), victim.services()["decoder"]
    answer = clients.submit(ask, victim, picture)
    encoder = log.freeze_at(HOLDING, "encoder")
    freeze(decoder)
    time.sleep(SILENCE_LIMIT + 1)
    decoder.resume()
    encoder.resume()
    assert same_result(answer.result(), ask(quiet, picture))
    assert encoder.is_running()


def test_the_pictures_of_a_client_that_left_take_no_more_leases(victim, quiet):
    log, client = Log(victim), http.client.HTTPConnection("127.0.0.1", victim.port)
    body = json.dumps(chat_body([user(*(new_picture() for _ in range(8)))]))
    client.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})
    encoder = log.freeze_at(HOLDING, "encoder")
    client.close()
    # The gateway has seen the close by the time it has answered this.
    victim.get("/v1/models")
    encoder.resume()
    picture = new_picture()
    assert same_result(ask(victim, picture), ask(quiet, picture))
    # The picture under way, at most one that was already asked for, and the new one.
    assert log.count(HOLDING) == log.count(RELEASED) <= 3


def test_a_picture_that_kills_two_encoders_gets_an_error(victim, quiet, clients):
    log, picture = Log(victim), new_picture()
    response = clients.submit(victim.try_chat, [user("What is this?", picture)])
    for attempt in 1, 2:
        log.freeze_at(HOLDING, "encoder", attempt).kill()
    assert response.result().status_code == 503
    assert "twice" in response.result().text
    assert same_result(victim.chat("Hello"), quiet.chat("Hello"))
    assert log.count(HOLDING) == 2


@pytest.mark.parametrize("lent", [False, True], ids=["between leases", "under a lease"])
def test_the_encoder_follows_a_killed_decoder_to_its_successors_arena(victim, quiet, clients, lent):
    ask(victim, new_picture())
    log, encoder, decoder = Log(victim), victim.services()["encoder"], victim.services()["decoder"]
    old = arenas(decoder)
    assert arenas(encoder) == old != set()
    if lent:
        lost = clients.submit(victim.try_chat, [user(new_picture())])
        log.freeze_at(HOLDING, "decoder")
    os.kill(decoder.pid, signal.SIGKILL)
    if lent:
        assert lost.result().status_code == 503
    wait_until(lambda: not decoder.is_running() and victim.health() == 200, "the decoder is replaced")
    picture = new_picture()
    assert same_result(ask(victim, picture), ask(quiet, picture))
    assert arenas(encoder) == arenas(victim.services()["decoder"]) != old
