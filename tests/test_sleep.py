"""--sleep-idle-seconds ends the decoder and the encoder, and so frees all that they hold but the conversations."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from harness import Server, models, run_sublet, same_result, user, wait_until
from harness.pictures import noise
from harness.rpc import protos
from harness.usage import MIB, Usage

SIZES = ("-c", 1024, "-np", 2, "-t", 1, "--image-max-tokens", 16, "--metrics", "--sleep-idle-seconds", 1)
QUESTION = [user(noise(1), "What is this?")]
RELEASE = "stopping the models"


@pytest.fixture
def sleeper():
    with Server(*models.tiny().flags, *SIZES) as server:
        yield server
        print(server.log)


def is_sleeping(server):
    return server.get("/props").json()["is_sleeping"]


def wait_for_sleep(server):
    wait_until(lambda: is_sleeping(server) and set(server.services()) == {"gateway"}, "the models have gone")


def test_twenty_rounds_fall_to_the_same_floor_and_wake_with_drafts(sleeper):
    first, floors = sleeper.chat(QUESTION), []
    for _ in range(20):
        wait_for_sleep(sleeper)
        floors.append(Usage.of(sleeper.services()["gateway"]))
        reply = sleeper.chat(QUESTION)
        assert same_result(reply, first) and reply.drafted > 0 and "lease_in_ms" in reply.timings
    early, late = Usage.median(floors[:5]), Usage.median(floors[-5:])
    assert late.memory < early.memory + 4 * MIB and late.descriptors <= early.descriptors
    assert "starting it again" not in sleeper.log


def talk(topic):
    return [{"role": "system", "content": f"{topic}. " * 100}, user(noise(2), f"{topic}? " * 60)]


def kept_bytes(server):
    folder = f"/proc/{server.process.pid}/fd"
    memory = next(entry for entry in os.scandir(folder) if "sublet-conversations" in os.readlink(entry))
    return memory.stat().st_blocks * 512


@pytest.mark.parametrize("runner", ["0", "1"], ids=["own", "stock"])
def test_conversations_in_slots_and_out_of_them_outlast_sleeps_within_cache_ram(runner):
    flags, env = (*models.tiny().flags, *SIZES, "-np", 1), {"SUBLET_STOCK_RUNNER": runner}
    with Server(*flags, env=env) as server:
        firsts = {topic: server.chat(talk(topic)) for topic in ("Ant", "Bee", "Cod")}
        # One of them is not touched between the two sleeps.
        for topics in ("Cod", "Ant"), ("Bee", "Ant"):
            wait_for_sleep(server)
            for topic in topics:
                reply = server.chat(talk(topic))
                assert reply.timings["prompt_n"] < 100 and "encode_ms" not in reply.timings
                assert same_result(reply, firsts[topic], 0.02) and reply.accepted > 0
        assert "WARN" not in server.log
    with Server(*flags, "--cache-ram", 1, env=env) as server:
        topics = [f"No{number}" for number in range(8)]
        for topic in topics:
            server.chat(talk(topic))
        wait_for_sleep(server)
        assert 0 < kept_bytes(server) < 1.1 * MIB
        assert [server.chat(talk(topic)).timings["cache_n"] > 700 for topic in (topics[-1], topics[0])] == [True, False]


def test_a_grpc_client_that_stops_reading_is_dropped_and_the_server_sleeps():
    options = {"max_tokens": 1000, "logprobs": 1000, "sampling": {"temperature": 0}}
    request = protos().CompletionRequest(prompt=[{"text": "Hi"}], options=options)
    # Otherwise the client's library would take in megabytes for it.
    window = [("grpc.http2.bdp_probe", 0)]
    with (
        Server(*models.tiny().flags, *SIZES, "--timeout", 2) as server,
        grpc.insecure_channel(server.grpc_address, window) as channel,
    ):
        stream = protos().InferenceStub(channel).StreamComplete(request)
        next(stream)
        wait_for_sleep(server)
        with pytest.raises(grpc.RpcError) as dropped:
            list(stream)
    assert dropped.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED and "--timeout" in dropped.value.details()


def test_requests_that_arrive_just_as_the_release_starts_are_answered(sleeper):
    first = sleeper.chat(QUESTION)

    def ask_after(seconds):
        time.sleep(seconds)
        return sleeper.chat(QUESTION)

    # Around the moment of the decision, and then while the processes are ending.
    for seconds in 0.99, 1.0, 1.005:
        assert same_result(ask_after(seconds), first)
    releases = sleeper.log.count(RELEASE)
    while sleeper.log.count(RELEASE) == releases:
        assert sleeper.health() == 200
    with ThreadPoolExecutor(4) as clients:
        for reply in clients.map(ask_after, [0, 0.002, 0.01, 0.05]):
            assert same_result(reply, first) and reply.drafted > 0


def test_looking_at_a_sleeping_server_does_not_wake_it_and_tokenizing_does(sleeper):
    sleeper.chat(QUESTION)
    awake = sleeper.get("/props").json()
    wait_for_sleep(sleeper)
    assert sleeper.get("/health").json() == {"status": "ok"}
    assert sleeper.get("/props").json() == awake | {"is_sleeping": True}
    assert sleeper.get("/v1/models").json()["data"][0]["meta"]["n_ctx"] == 1024
    assert [slot["n_prompt_tokens"] for slot in sleeper.get("/slots").json()] == [0, 0]
    assert "llamacpp:tokens_predicted_total 12\n" in sleeper.get("/metrics").text
    assert "waking" not in sleeper.log
    assert len(sleeper.post("/tokenize", {"content": "Hello"}).json()["tokens"]) == 5
    assert "waking" in sleeper.log


def test_a_reply_that_outlasts_the_idle_time_keeps_it_awake(sleeper):
    sleeper.chat("Hello")
    with sleeper.try_chat("Go on", stream=True, max_tokens=900, logprobs=False) as response:
        decoder, releases = sleeper.services()["decoder"], sleeper.log.count(RELEASE)
        decoder.suspend()
        time.sleep(1.5)
        decoder.resume()
        assert response.text.endswith("data: [DONE]\n\n") and sleeper.log.count(RELEASE) == releases


def test_a_gateway_that_is_killed_in_its_sleep_comes_back_awake_and_a_stop_needs_no_waking(sleeper):
    wait_for_sleep(sleeper)
    gateway = sleeper.services()["gateway"]
    gateway.kill()
    wait_until(lambda: not gateway.is_running() and sleeper.health() == 200, "the gateway is replaced")
    assert sleeper.chat(QUESTION).drafted > 0
    wait_for_sleep(sleeper)
    sleeper.process.terminate()
    assert sleeper.process.wait(60) == 0


def test_a_failed_waking_is_a_503_and_is_tried_again(tmp_path):
    model = shutil.copy(models.tiny().model, tmp_path / "model.gguf")
    with Server("-m", model, *SIZES) as server:
        wait_for_sleep(server)
        hidden = model.rename(tmp_path / "hidden")
        assert (server.try_chat("Hello").status_code, server.health()) == (503, 503)
        hidden.rename(model)
        server.wait_healthy()
        assert server.chat("Hello").drafted > 0


@pytest.mark.parametrize("mode", [("--single-process",), ("decoder", "--sockets", "@unused")], ids=["single", "lone"])
def test_it_is_refused_where_no_launcher_could_end_the_processes(mode):
    result = run_sublet(*mode, *models.tiny().flags, *SIZES)
    assert result.returncode == 2 and result.stderr.count("\n") == 1 and "--sleep-idle-seconds" in result.stderr
