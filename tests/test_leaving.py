"""A client that leaves or stops reading costs nobody else anything, and thousands of requests leave nothing behind."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import Server, models, same_result, user, wait_until
from harness.chat import chat_body
from harness.pictures import encode, noise
from harness.usage import MIB, Usage, before_and_after

BATCH = 32
HOLDING, RELEASED = "holding the arena", "released the arena"
NEXT = [user(noise(1, (64, 64)), "Well?")]
TINY_SIZES = ("-c", 2048, "-t", 1, "--image-min-tokens", 1, "--image-max-tokens", 16)


@pytest.fixture
def server(serve_small):
    return serve_small("-ub", BATCH, "--image-max-tokens", 256, env={"SUBLET_LOG": "info,sublet_encoder=debug"})


def send(server, messages, **fields):
    client = http.client.HTTPConnection("127.0.0.1", server.port)
    client.request("POST", "/v1/chat/completions", json.dumps(chat_body(messages, **fields)))
    return client


def slot(server):
    return server.get("/slots").json()[0]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("phase", ["encoding", "prefill", "decoding"])
def test_work_stops_when_its_client_leaves_and_the_next_request_is_unharmed(server, phase, stream):
    cold, leases = server.chat(NEXT, cache_prompt=False), server.log.count(HOLDING)
    messages, progress, begun, slack = {
        "encoding": (
            [user(*(noise(100 + 10 * stream + n, (512, 512)) for n in range(8)))],
            lambda: server.log.count(HOLDING) - leases,
            1,
            2,
        ),
        "prefill": ("y" * 3000, lambda: slot(server)["n_prompt_tokens"], 4 * BATCH, 3 * BATCH),
        "decoding": ("Go on", lambda: slot(server)["next_token"][0]["n_decoded"], 20, 30),
    }[phase]
    client = send(server, messages, max_tokens=1000, stream=stream, cache_prompt=False)
    wait_until(lambda: progress() >= begun, f"the {phase} has begun")
    client.close()
    at_leaving = progress()
    wait_until(lambda: not slot(server)["is_processing"], "the slot is free")
    wait_until(lambda: server.log.count(HOLDING) == server.log.count(RELEASED), "the arena is back")
    assert progress() <= at_leaving + slack
    reply = server.chat(NEXT)
    assert same_result(reply, cold) and reply.drafted > 0


def test_a_client_that_leaves_the_queue_gives_its_place_back(serve_small):
    server = serve_small("--max-queue", 1)
    with server.try_chat("Go on", max_tokens=4000, stream=True):
        wait_until(lambda: slot(server)["is_processing"], "the reply runs")
        with server.try_chat("Wait", stream=True):
            assert server.try_chat("One too many").status_code == 429

        def is_queued():
            with server.try_chat("Room again", stream=True) as response:
                return response.status_code == 200

        wait_until(is_queued, "the place is free")
        assert slot(server)["is_processing"]


def test_a_client_that_reads_nothing_does_not_keep_the_only_slot(serve):
    server = serve(*models.tiny().flags, *TINY_SIZES, "-np", 1)
    alone = server.chat(NEXT)
    # Several times what the sockets and the services buffer on the way.
    client = send(server, "Go on", max_tokens=1500, top_logprobs=200, stream=True)
    assert client.getresponse().status == 200
    assert same_result(server.chat(NEXT), alone)
    client.close()


def test_memory_and_descriptors_level_off_over_a_thousand_pictures():
    with Server(*models.tiny().flags, *TINY_SIZES, "-np", 2, "--cache-ram", 2, "--image-cache", 1) as server:
        services = server.services()
        samples = {name: [] for name in services}

        def ask(seed):
            file, broken = encode(noise(seed)), seed % 10 == 9
            response = server.try_chat([user(file[:20_000] if broken else file)], max_tokens=2, logprobs=False)
            assert response.status_code == (400 if broken else 200), response.text

        with ThreadPoolExecutor(2) as clients:
            for first in range(0, 1000, 50):
                list(clients.map(ask, range(first, first + 50)))
                for name, process in services.items():
                    samples[name].append(Usage.of(process))
    for name, series in samples.items():
        # Keeping each picture's pixels, or each conversation's state, would add 24 MiB or more between the two.
        early, late = before_and_after(series)
        assert late.memory < early.memory + 8 * MIB and late.descriptors <= early.descriptors + 2, name
