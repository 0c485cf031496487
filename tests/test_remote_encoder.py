"""--encoder: one encoder behind TLS, for several decoders."""

import contextlib
import re
import shlex
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import Server, same_result, user
from harness.cache import ROOT
from harness.pictures import noise
from harness.server import free_ports, run_sublet, wait_until


def make_identity(folder):
    """By the very command that the docs give."""
    command = re.search(r"^openssl req (.*\\\n)*.*", (ROOT / "docs/deploy.md").read_text(), re.M)[0]
    subprocess.run(shlex.split(command.replace("\\\n", " ")), cwd=folder, check=True, capture_output=True)
    return folder / "encoder.pem"


@pytest.fixture(scope="module")
def identity(tmp_path_factory):
    return make_identity(tmp_path_factory.mktemp("identity"))


@contextlib.contextmanager
def encoder(flags, identity, port):
    process = Server("encoder", *flags, "--encoder-listen", f"127.0.0.1:{port}", "--encoder-identity", identity)
    try:
        wait_until(lambda: "listening for decoders" in process.log or process.process.poll(), "the encoder listens")
        assert process.process.poll() is None, process.log
        yield process
    finally:
        process.stop()


@pytest.fixture(scope="module")
def port(small_flags, identity):
    (port,) = free_ports(1)
    with encoder(small_flags, identity, port):
        yield port


def using(port, identity):
    return "--encoder", f"https://127.0.0.1:{port}", "--encoder-identity", identity


def test_two_decoders_share_it_and_answer_as_with_their_own(small_flags, server, port, identity):
    flags = (*small_flags, *using(port, identity))
    questions = [[user("Look", noise(seed, (200, 120)))] for seed in (901, 902)]
    with Server(*flags) as one, Server(*flags, "--single-process") as two, ThreadPoolExecutor() as clients:
        assert one.services().keys() == {"gateway", "decoder"}
        replies = list(clients.map(Server.chat, (one, two), questions))
        for reply, question in zip(replies, questions, strict=True):
            assert same_result(reply, server.chat(question))
            assert reply.timings["encode_ms"] > 0 == reply.timings["lease_in_ms"] == reply.timings["lease_out_ms"]
        seen_by_the_other = two.chat(questions[0])
        assert same_result(seen_by_the_other, replies[0]) and "encode_ms" not in seen_by_the_other.timings
        memory = one.get("/ui/activity").json()["memory"]
        assert memory["owners"]["encoder"] == memory["tenants"]["encoder"] == 0


def test_text_goes_on_while_it_is_away_and_pictures_once_it_is_back(small_flags, identity):
    (port,) = free_ports(1)
    with contextlib.ExitStack() as stack:
        with encoder(small_flags, identity, port):
            server = stack.enter_context(Server(*small_flags, *using(port, identity)))
        assert server.health() == 503 and server.chat("Hello").text
        with encoder(small_flags, identity, port):
            assert server.chat([user("Look", noise(903))]).timings["encode_ms"] > 0


@pytest.mark.parametrize("difference", ["identity", "limits"])
def test_ends_that_differ_do_not_connect_and_the_log_says_why(small_flags, port, identity, tmp_path, difference):
    flags, reason = {
        "identity": (using(port, make_identity(tmp_path)), "does not show this --encoder-identity"),
        "limits": ((*using(port, identity), "--image-max-tokens", 128), "another mmproj, other --image-min-tokens"),
    }[difference]
    gateway = Server("gateway", "--sockets", tmp_path / "run", *small_flags, *flags)
    try:
        wait_until(gateway.health, "the gateway answers")
        assert "encoder" in gateway.get("/health").json()["error"]["message"]
        assert gateway.log.count(reason) == 1, gateway.log
    finally:
        gateway.stop()


def test_only_a_caller_with_the_identity_reaches_the_encoder(port, identity, tmp_path):
    def first_words(own):
        context = ssl.create_default_context(cafile=identity)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if own:
            context.load_cert_chain(own)
        with context.wrap_socket(
            socket.create_connection(("127.0.0.1", port), 60), server_hostname="sublet-encoder"
        ) as tls:
            return tls.recv(9)

    assert first_words(identity)[3] == 4, "an HTTP/2 SETTINGS frame"
    for own in None, make_identity(tmp_path):
        with pytest.raises((ssl.SSLError, ConnectionResetError)):
            first_words(own)


def test_wrong_flags_are_refused_at_the_start(small_flags, port, identity, tmp_path):
    (tmp_path / "empty.pem").touch()
    for flags, reason in (
        (("--encoder", f"http://127.0.0.1:{port}"), "expected https://HOST:PORT"),
        (("--encoder", f"https://127.0.0.1:{port}"), "need --encoder-identity"),
        (using(port, tmp_path / "empty.pem"), "empty.pem as --encoder-identity"),
        (("--encoder-listen", f"127.0.0.1:{port}"), "is for `sublet encoder`"),
    ):
        done = run_sublet(*small_flags, *flags)
        assert done.returncode in (1, 2) and reason in done.stderr, done.stderr
    done = run_sublet("encoder", *small_flags, "--encoder-listen", f"127.0.0.1:{port}")
    assert done.returncode == 2 and "need --encoder-identity" in done.stderr, done.stderr
