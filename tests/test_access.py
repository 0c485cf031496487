"""Who may call, how much they may send, and how connections end."""

import contextlib
import http.client
import json
import os
import socket
import subprocess

import grpc
import pytest
import requests
from grpc_health.v1 import health_pb2, health_pb2_grpc

from harness import Server, run_sublet, wait_until
from harness.chat import chat_body, events
from harness.rpc import protos
from harness.server import PATIENCE, free_ports

CHAT = "/v1/chat/completions"
PAGE = "https://chat.example"


@pytest.fixture
def guarded(serve_small):
    return serve_small("--api-key", "first,second", "--cors-origins", PAGE, "--timeout", 2)


@contextlib.contextmanager
def gateway(small_flags, folder, *flags):
    """A gateway with no services behind it, which starts in an instant."""
    server = Server("gateway", *small_flags, "--sockets", folder, *flags)
    try:
        wait_until(lambda: "listening on" in server.log or server.process.poll() is not None, "the gateway listens")
        yield server
    finally:
        server.stop()


def upload(server, length, sent=b"", headers=()):
    """Starts a request whose body is said to have `length` bytes."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)
    connection.request("POST", CHAT, sent, {"Content-Length": str(length), **dict(headers)})
    return connection


@pytest.mark.parametrize(
    ("headers", "admitted"),
    [
        ({}, False),
        ({"authorization": "Bearer firs"}, False),
        ({"authorization": "Bearer first,second"}, False),
        ({"x-api-key": ""}, False),
        ({"authorization": "Bearer first"}, True),
        ({"authorization": "bearer second"}, True),
        ({"x-api-key": "second"}, True),
    ],
)
def test_a_key_guards_http_and_grpc_alike(guarded, headers, admitted):
    for response in guarded.post(CHAT, chat_body("Hi"), headers=headers), guarded.get("/props", headers=headers):
        assert response.status_code == (200 if admitted else 401)
        assert admitted or response.json()["error"]["type"] == "authentication_error"
    with grpc.insecure_channel(guarded.grpc_address) as channel:
        call = protos().InferenceStub(channel).GetModel.future(protos().GetModelRequest(), metadata=[*headers.items()])
        assert call.code() == (grpc.StatusCode.OK if admitted else grpc.StatusCode.UNAUTHENTICATED)


def test_health_and_preflights_need_no_key(guarded):
    assert guarded.get("/health").json() == guarded.get("/v1/health").json() == {"status": "ok"}
    with grpc.insecure_channel(guarded.grpc_address) as channel:
        status = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status
    assert status == health_pb2.HealthCheckResponse.SERVING
    asking = {"Origin": PAGE, "Access-Control-Request-Headers": "authorization, content-type"}
    preflight = requests.options(guarded.url + CHAT, headers=asking, timeout=PATIENCE)
    assert (preflight.status_code, preflight.headers["Access-Control-Allow-Origin"]) == (200, PAGE)
    assert preflight.headers["Access-Control-Allow-Headers"] == "authorization, content-type"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": PAGE}, 200),
        ({"Origin": f"{PAGE}.other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Host": "rebound.example", "Origin": "http://rebound.example"}, 403),
        ({"Host": "localhost:8080", "Origin": "http://localhost:8080"}, 200),
    ],
)
def test_only_listed_pages_may_call(guarded, headers, status):
    response = guarded.get("/props", headers=headers | {"X-Api-Key": "first"})
    assert response.status_code == status
    assert ("Access-Control-Allow-Origin" in response.headers) == (headers.get("Origin") == PAGE)


def test_a_connection_that_makes_no_progress_is_closed(guarded):
    for port, sent in (guarded.port, b""), (guarded.port, b"POST / HTTP/1.1\r\nHo"), (guarded.grpc_port, b""):
        with socket.create_connection(("127.0.0.1", port), timeout=25) as client:
            client.sendall(sent)
            # Raises if the server keeps it open.
            client.makefile("rb").read()
    assert upload(guarded, 100, b"{", {"X-Api-Key": "first"}).getresponse().status == 408


def test_a_client_that_takes_nothing_of_its_reply_is_dropped(guarded):
    def connected():
        peers = [each.raddr for each in guarded.services()["gateway"].net_connections("tcp")]
        return connection.sock.getsockname() in peers

    connection = http.client.HTTPConnection("127.0.0.1", guarded.port, timeout=PATIENCE)
    # The reply is several times what the kernel buffers.
    body = json.dumps({"content": "a " * 300_000, "with_pieces": True})
    connection.request("POST", "/tokenize", body, {"X-Api-Key": "first"})
    response = connection.getresponse()
    wait_until(lambda: not connected(), "the server drops the connection", 60)
    with pytest.raises((ConnectionError, http.client.IncompleteRead)):
        response.read()


def test_a_full_queue_gets_a_429_with_retry_after(serve_small):
    server = serve_small("--max-queue", 1)
    with contextlib.ExitStack() as streams:
        running = events(streams.enter_context(server.try_chat("Go on", max_tokens=4000, stream=True)))
        next(running)
        assert streams.enter_context(server.try_chat("Wait", stream=True)).status_code == 200
        response = server.try_chat("One too many", stream=True)
        assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
        assert response.json()["error"]["type"] == "rate_limit_error"
    wait_until(lambda: server.try_chat("Room again").status_code == 200, "the queue has room")


REBOUND = {"Host": "rebound.example:8080"}
SAME_ORIGIN = {"Sec-Fetch-Site": "same-origin"}
OTHER_SITES = {
    "a site": {"Origin": PAGE},
    "a sandboxed frame": {"Origin": "null"},
    "a name that starts like loopback": {"Origin": "http://localhost.other.example"},
    "a name that starts like an address": {"Origin": "http://127.0.0.1.other.example"},
    "another machine": {"Origin": "http://192.168.1.9:8080"},
    "a tag that loads a URL": {"Sec-Fetch-Site": "cross-site"},
    "a rebound name": REBOUND | {"Origin": "http://rebound.example:8080"},
    "a rebound name, said to be the same": REBOUND | SAME_ORIGIN,
}
WELCOME = {
    "a loopback page": {"Origin": "http://localhost:3000", "Sec-Fetch-Site": "cross-site"},
    "a page on a loopback address": {"Origin": "http://127.0.0.1:5173"},
    "a page on IPv6 loopback": {"Origin": "http://[::1]:5173"},
    "a desktop app": {"Origin": "tauri://localhost"},
    "an editor": {"Origin": "vscode-webview://1a2b"},
    "the own page by address": {"Host": "192.168.1.5:8080", "Origin": "http://192.168.1.5:8080"},
    "the own page by the machine's name": {"Host": "box.local:8080", "Origin": "http://box.local:8080"},
    "the own page behind a TLS proxy": SAME_ORIGIN | {"Origin": "https://llm.example"},
    "its polls": SAME_ORIGIN | {"Host": "llm.example", "Referer": "https://llm.example/"},
    "a program behind a proxy": {"Host": "llm.example", "X-Forwarded-For": "192.0.2.1"},
    "a program in a container": {"Host": "host.docker.internal:8080"},
    "Node behind a proxy": {"Host": "llm.example", "Accept-Language": "*", "Sec-Fetch-Mode": "cors"},
    "PowerShell behind a proxy": {"Host": "llm.example", "User-Agent": "Mozilla/5.0 (Windows NT 10.0) PowerShell/7.5"},
}


@pytest.mark.parametrize("caller", OTHER_SITES | WELCOME)
def test_without_a_key_other_sites_get_a_403_and_the_rest_is_served(server, caller):
    headers = (OTHER_SITES | WELCOME)[caller]
    for response in (
        server.post(CHAT, chat_body("Hi", max_tokens=1), headers=headers),
        server.get("/props", headers=headers),
    ):
        if caller in WELCOME:
            assert response.status_code == 200
        else:
            assert response.status_code == 403 and "--cors-origins" in response.text
            assert "Access-Control-Allow-Origin" not in response.headers


@pytest.mark.parametrize("agent", ["Mozilla/5.0 (X11; Linux x86_64)", "set by the page"])
def test_a_rebound_page_cannot_read_though_its_get_names_no_origin(server, agent):
    browser = {"User-Agent": agent, "Accept-Language": "en"}
    assert server.get("/props", headers=REBOUND | browser).status_code == 403
    assert server.get("/props", headers=browser).status_code == 200


def test_another_site_cannot_call_over_grpc(server):
    with grpc.insecure_channel(server.grpc_address) as channel:
        call = protos().InferenceStub(channel).GetModel.future(protos().GetModelRequest(), metadata=[("origin", PAGE)])
        assert call.code() == grpc.StatusCode.PERMISSION_DENIED


@pytest.mark.parametrize(
    ("flags", "origin", "status"),
    [([], "http://localhost:3000", 400), (["--cors-origins", "*"], PAGE, 400), (["--api-key", "k"], PAGE, 401)],
)
def test_an_allowed_page_can_read_errors(small_flags, tmp_path, flags, origin, status):
    with gateway(small_flags, tmp_path, *flags) as server:
        response = server.post(CHAT, {}, headers={"Origin": origin})
    assert (response.status_code, response.headers["Access-Control-Allow-Origin"]) == (status, origin)


def test_a_body_past_the_limit_gets_a_413_whether_or_not_it_states_its_length(server):
    assert upload(server, 1 << 40).getresponse().status == 413
    response = server.post(CHAT, data=(b" " * (1 << 20) for _ in range(129)))
    assert response.status_code == 413 and "128 MiB" in response.text
    assert server.post(CHAT, data=b'{"messages": 1}' + b" " * (8 << 20)).status_code == 400


def test_large_bodies_share_one_budget_that_is_given_back(small_flags, tmp_path):
    size = 120 << 20
    with gateway(small_flags, tmp_path) as server:
        held = [upload(server, size + 1, bytes(size)) for _ in range(8)]
        response = server.post(CHAT, data=bytes(size))
        assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
        with grpc.insecure_channel(server.grpc_address) as channel, pytest.raises(grpc.RpcError) as refusal:
            channel.unary_unary("/sublet.v1.Inference/Chat")(bytes(size), timeout=PATIENCE)
        assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        for connection in held:
            connection.close()
        wait_until(lambda: server.post(CHAT, data=bytes(size)).status_code == 400, "there is room again")


def test_both_ports_serve_tls(small_flags, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=sublet -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    server = Server(*small_flags, "--ssl-cert-file", certificate, "--ssl-key-file", key)
    try:
        wait_until(lambda: "all services are ready" in server.log, "the server is ready")
        assert server.health() is None
        server.url = server.url.replace("http:", "https:")
        assert server.post(CHAT, chat_body("Hi"), verify=certificate).json()["usage"]["completion_tokens"] == 12
        for address in server.grpc_address, f"127.0.0.1:{server.port}":
            with grpc.secure_channel(address, grpc.ssl_channel_credentials(certificate.read_bytes())) as channel:
                assert protos().InferenceStub(channel).GetModel(protos().GetModelRequest()).context == 4096
    finally:
        server.stop()

    port, grpc_port = free_ports(2)
    swapped = ["--ssl-cert-file", key, "--ssl-key-file", certificate, "--port", port, "--grpc-port", grpc_port]
    result = run_sublet(*small_flags, *swapped)
    assert result.returncode != 0 and f"cannot use --ssl-cert-file {key}" in result.stderr


@pytest.mark.parametrize(
    ("flags", "warned"), [([], False), (["--host", "0.0.0.0"], True), (["--host", "0.0.0.0", "--api-key", "k"], False)]
)
def test_listening_publicly_without_a_key_is_warned_of(small_flags, tmp_path, flags, warned):
    with gateway(small_flags, tmp_path, *flags) as server:
        assert server.health() == 503
    assert ("set --api-key" in server.log) == warned


@pytest.mark.parametrize(("drain", "tokens", "finishes"), [(PATIENCE, 300, True), (0, 4000, False)])
def test_a_stopping_server_lets_replies_finish_and_tells_those_it_cuts_off(small_flags, drain, tokens, finishes):
    with Server(*small_flags, "--drain-timeout", drain) as server:
        with server.try_chat("Go on", max_tokens=tokens, stream=True) as response:
            stream = events(response)
            next(stream)
            server.process.terminate()
            wait_until(lambda: server.health() is None, "the port is closed")
            *_, last = stream
        assert last == "[DONE]" if finishes else last["error"]["type"] == "unavailable_error"
        assert server.process.wait(PATIENCE) == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can call as another user")
@pytest.mark.parametrize("name", ["decoder", "encoder", "arena"])
def test_the_inner_sockets_serve_only_their_owner(server, name):
    command = server.services()["decoder"].cmdline()
    address = command[command.index("--sockets") + 1].replace("@", "\0") + f"/{name}"

    def is_turned_away(user):
        with socket.socket(socket.AF_UNIX) as client:
            os.seteuid(user)
            try:
                client.connect(address)
            finally:
                os.seteuid(0)
            client.settimeout(PATIENCE if user else 0.5)
            with contextlib.suppress(TimeoutError):
                return client.recv(1) == b""
        return False

    assert is_turned_away(65534) and not is_turned_away(0)
