"""Stopping, and services that die or freeze."""

import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest
import requests
from grpc_health.v1 import health_pb2, health_pb2_grpc

from harness import Server, pictures, same_result, user, wait_until
from harness.chat import events

COLD = {"cache_prompt": False}
# Runs for minutes, unless something ends it.
ENDLESS = {"stream": True, "max_tokens": None, "logprobs": False}


@pytest.fixture
def start(small_flags):
    """Starts a server of the test's own, and waits until it is healthy."""
    started = []

    def start(*flags):
        started.append(server := Server(*small_flags, "-c", "16384", *flags))
        server.wait_healthy()
        return server

    yield start
    for server in started:
        server.stop()
        print(server.log)


def under_way(server, **fields):
    """The rest of a streamed reply that has begun."""
    stream = events(server.try_chat("Go on.", **ENDLESS | fields))
    while not next(stream)["choices"][0]["delta"].get("content"):
        pass
    return stream


def grpc_health(server):
    with grpc.insecure_channel(server.grpc_address) as channel:
        status = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status
    return health_pb2.HealthCheckResponse.ServingStatus.Name(status)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_for_successor(server, name, old):
    wait_until(lambda: is_gone(old), f"the {name} has gone")
    wait_until(lambda: server.services().get(name, old) != old, f"the {name} is restarted")
    server.wait_healthy()


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_decoder_fails_its_replies_and_is_replaced(start, fault):
    server = start("--health-timeout", "3")
    question = [user(pictures.noise(1))]
    before, services = server.chat(question, **COLD), server.services()
    stream = under_way(server)
    services["decoder"].send_signal(fault)

    assert server.health() == 503
    assert any("error" in event for event in stream)
    wait_for_successor(server, "decoder", services["decoder"])
    assert same_result(server.chat(question, **COLD), before)
    assert "lease_in_ms" in server.chat([user(pictures.noise(2))]).timings
    assert {name for name, process in services.items() if is_gone(process)} == {"decoder"}


def test_a_decoder_that_is_stuck_in_one_step_is_replaced(start):
    # On one core, a single pass over this many tokens takes far longer than the limit.
    server = start("--step-timeout", "1", "-c", "65536", "-ub", "4096")
    decoder = server.services()["decoder"]
    with ThreadPoolExecutor() as clients:
        response = clients.submit(server.try_chat, "x" * 4000)
        wait_until(lambda: "the decoder is not ready" in server.get("/health").text, "health names the decoder")
        assert decoder.is_running() and grpc_health(server) == "NOT_SERVING"
    assert response.result().status_code == 503
    wait_for_successor(server, "decoder", decoder)
    assert "the decoder reports that it is stuck" in server.log


def test_an_encoder_that_lives_but_never_gives_the_arena_back_is_killed_at_the_step_timeout(start):
    # On one core, a picture of this many tokens takes far longer than the limit.
    server = start("--step-timeout", "2", "--image-max-tokens", "4096", "-ub", "32")
    decoder = server.services()["decoder"]
    response = server.try_chat([user(pictures.plain("teal", (2048, 2048)))])
    assert response.status_code == 503 and server.log.count("overdue while it holds the arena") == 2
    assert server.chat("Hello").drafted > 0 and decoder.is_running()


def test_health_answers_in_the_middle_of_one_long_step(start):
    server = start("-ub", "4096", "--drain-timeout", "0")
    with server.try_chat("x" * 4000, stream=True):
        before = wait_until(
            lambda: (slots := server.get("/slots").json())[0]["is_processing"] and slots, "it has begun"
        )
        assert [(server.health(), grpc_health(server)) for _ in range(5)] == [(200, "SERVING")] * 5
        # The slots are published at the start of each step.
        assert server.get("/slots").json() == before


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.parametrize("name", ["gateway", "encoder"])
def test_another_service_is_replaced_with_no_model_reload(start, name, fault):
    server = start("--health-timeout", "3")
    question = [{"role": "system", "content": "Be brief. " * 11}, user("Hello")]
    server.chat(question)
    services = server.services()
    services[name].send_signal(fault)
    wait_for_successor(server, name, services[name])
    assert server.services()["decoder"] == services["decoder"]
    assert server.chat(question).timings["cache_n"] > 100
    assert "lease_in_ms" in server.chat([user(pictures.noise(3))]).timings


@pytest.fixture
def unwatched(small_flags):
    """A server whose launcher was frozen before it saw the services become ready."""

    def attempt():
        server = Server(*small_flags)
        server.pid("decoder"), server.pid("encoder")
        (launcher := psutil.Process(server.process.pid)).suspend()
        wait_until(lambda: launcher.status() == psutil.STATUS_STOPPED, "the launcher is frozen")
        return stop(server) if "all services are ready" in server.log else server

    def stop(server):
        server.process.send_signal(signal.SIGCONT)
        server.stop()

    yield (server := wait_until(attempt, "the launcher is frozen in time"))
    stop(server)


def test_health_waits_until_the_launcher_would_restart_a_service(unwatched):
    wait_until(lambda: unwatched.health() and unwatched.try_chat([user(pictures.noise(1))]).ok, "the services answer")
    assert (unwatched.health(), grpc_health(unwatched)) == (503, "NOT_SERVING")
    unwatched.process.send_signal(signal.SIGCONT)
    unwatched.wait_healthy()
    (decoder := unwatched.services()["decoder"]).kill()
    wait_for_successor(unwatched, "decoder", decoder)


def test_restarts_slow_down_and_keep_the_planned_sizes(start):
    server = start()
    for _ in range(3):
        decoder = server.services()["decoder"]
        decoder.kill()
        wait_for_successor(server, "decoder", decoder)
    assert [line.rpartition(" ")[2] for line in server.log.splitlines() if "again in" in line] == [
        "250ms",
        "500ms",
        "1s",
    ]
    assert server.log.count("context 16384") == 1


@pytest.mark.parametrize("mode", [(), ("--single-process",)], ids=["three", "single"])
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
def test_a_stop_signal_lets_a_reply_finish_and_then_ends_everything(start, mode, stop):
    server = start("--drain-timeout", "200", *mode)
    services = server.services()
    stream = under_way(server, max_tokens=100)
    server.process.send_signal(stop)
    *_, last, done = stream
    assert (last["choices"][0]["finish_reason"], last["timings"]["predicted_n"], done) == ("length", 100, "[DONE]")
    assert server.process.wait(60) == 0
    assert all(map(is_gone, services.values()))


def test_a_reply_that_outlasts_the_drain_gets_an_error(start):
    server = start("--drain-timeout", "1")
    stream = under_way(server)
    server.process.terminate()
    assert any("error" in event for event in stream)
    assert server.process.wait(60) == 0


def test_a_second_signal_does_not_wait_for_replies(start):
    server = start("--drain-timeout", "600")
    services, stream = server.services(), under_way(server)
    server.process.terminate()
    wait_until(lambda: "signal again" in server.log, "the first signal has arrived")
    server.process.terminate()
    with pytest.raises(requests.RequestException):
        list(stream)
    assert server.process.wait(60) == 0
    wait_until(lambda: all(map(is_gone, services.values())), "the services have gone", 30)


def test_frozen_services_do_not_hold_up_a_stop(start):
    server = start("--drain-timeout", "0")
    services = server.services()
    services["decoder"].suspend()
    services["encoder"].suspend()
    server.process.terminate()
    assert server.process.wait(60) == 0
    assert all(map(is_gone, services.values()))


def test_a_killed_launcher_leaves_no_process_and_no_socket(start):
    server = start()
    services = server.services()
    command = services["decoder"].cmdline()
    place = command[command.index("--sockets") + 1]

    def open_sockets():
        with open("/proc/net/unix", errors="replace") as table:
            return [line for line in table if place in line]

    assert place.startswith("@") and open_sockets()
    stream = under_way(server)
    services["encoder"].suspend()
    server.process.kill()
    with pytest.raises(requests.RequestException):
        list(stream)
    wait_until(lambda: all(map(is_gone, services.values())), "the services have gone", 30)
    wait_until(lambda: not open_sockets(), "their sockets are closed", 30)
    assert server.health() is None
