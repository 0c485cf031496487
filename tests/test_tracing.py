"""One trace across the three services, as an OTLP collector receives it."""

import contextlib
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from harness import Server, models, user
from harness.chat import chat_body, events
from harness.jaeger import attributes, jaeger, spans_of
from harness.pictures import encode, noise
from harness.programs import find
from harness.rpc import protos
from harness.server import free_ports, wait_until

SECRET = "the-password-is-swordfish"
KEY = "key-0f-the-caller"
CALLER = "00f067aa0ba902b7"
TRACES = {"http": "11" * 16, "grpc": "22" * 16}


@contextlib.contextmanager
def http_collector(exports, identity=None):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path == "/v1/traces":
                exports.append(otlp.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as collector:
        if identity:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=identity)
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_cert_chain(identity)
            collector.socket = context.wrap_socket(collector.socket, server_side=True)
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        yield collector.server_port
        collector.shutdown()


@contextlib.contextmanager
def grpc_collector(exports, identity=None):
    class Service(otlp_grpc.TraceServiceServicer):
        def Export(self, request, context):
            exports.append(request)
            return otlp.ExportTraceServiceResponse()

    collector = grpc.server(ThreadPoolExecutor(3))
    otlp_grpc.add_TraceServiceServicer_to_server(Service(), collector)
    if pem := identity and identity.read_bytes():
        port = collector.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(pem, pem)], pem, True))
    else:
        port = collector.add_insecure_port("127.0.0.1:0")
    collector.start()
    yield port
    collector.stop(None)


def headers(via):
    return {"traceparent": f"00-{TRACES[via]}-{CALLER}-01", "authorization": f"Bearer {KEY}"}


def ask_both_ways(server):
    body = chat_body([user(SECRET, noise(1))], stream=True)
    response = server.post("/v1/chat/completions", body, headers=headers("http"))
    assert list(events(response))[-1] == "[DONE]"
    content = [{"text": SECRET}, {"image": encode(noise(2))}]
    with grpc.insecure_channel(server.grpc_address) as channel:
        request = protos().ChatRequest(messages=[{"content": content}], options={"max_tokens": 4})
        _, call = protos().InferenceStub(channel).Chat.with_call(request, metadata=list(headers("grpc").items()))
    assert {"http": response.headers["x-trace-id"], "grpc": dict(call.initial_metadata())["x-trace-id"]} == TRACES


@pytest.mark.parametrize(("protocol", "collector"), [("http/protobuf", http_collector), ("grpc", grpc_collector)])
def test_spans_reach_an_https_collector_only_if_its_certificate_is_trusted(tmp_path, protocol, collector):
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=collector -keyout -"
    extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    identity, stranger = tmp_path / "identity.pem", tmp_path / "stranger.pem"
    for path in identity, stranger:
        path.write_bytes(subprocess.check_output(f"{make} {extensions}".split()))
    for trusted in identity, stranger:
        with collector(exports := [], identity) as port:
            settings = {"ENDPOINT": f"https://127.0.0.1:{port}", "PROTOCOL": protocol, "CERTIFICATE": trusted}
            settings |= {"CLIENT_CERTIFICATE": identity, "CLIENT_KEY": identity}
            env = {f"OTEL_EXPORTER_OTLP_{name}": str(value) for name, value in settings.items()}
            with Server("-m", models.tiny().model, "-c", 256, "-t", 1, env=env) as server:
                server.chat("Hello")
        names = {span.name for export in exports for _, span in spans_of(export)}
        assert ("chat model.gguf" in names) == (trusted == identity)


@pytest.mark.parametrize(("protocol", "collector"), [(None, http_collector), ("grpc", grpc_collector)])
def test_a_request_is_one_tree_of_spans_under_its_caller_s_and_holds_no_secret(small_flags, protocol, collector):
    exports = []
    with collector(exports) as port:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}", "SUBLET_LOG": "debug"}
        env |= {"OTEL_EXPORTER_OTLP_PROTOCOL": protocol} if protocol else {}
        # Each service sends its last spans as it stops.
        with Server(*small_flags, "--api-key", KEY, env=env) as server:
            ask_both_ways(server)

    spans = [each for export in exports for each in spans_of(export)]
    for via, root in ("http", "POST /v1/chat/completions"), ("grpc", "sublet.v1.Inference/Chat"):
        trace = {span.span_id: (service, span) for service, span in spans if span.trace_id.hex() == TRACES[via]}
        named = {(service, span.name): span for service, span in trace.values()}
        assert named.keys() >= {
            ("sublet-gateway", root),
            ("sublet-encoder", "sublet.v1.Encoder/Prepare"),
            ("sublet-decoder", "sublet.v1.Decoder/Generate"),
            ("sublet-encoder", "sublet.v1.Encoder/Encode"),
        }
        orphans = [
            (span.name, span.parent_span_id.hex()) for _, span in trace.values() if span.parent_span_id not in trace
        ]
        assert orphans == [(root, CALLER)]
        encoded = named["sublet-encoder", "sublet.v1.Encoder/Encode"].end_time_unix_nano
        assert named["sublet-gateway", root].end_time_unix_nano > encoded
    for secret in SECRET, KEY:
        assert secret not in str(exports) and secret not in server.log


def test_a_dead_collector_harms_neither_replies_nor_the_exit(small_flags):
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_ports(1)[0]}", "OTEL_BSP_SCHEDULE_DELAY": "10"}
    with Server(*small_flags, env=env) as server:
        ask_both_ways(server)
    assert server.process.returncode == 0
    assert "ERROR" not in server.log


def test_without_a_collector_a_reply_names_no_trace(server):
    assert "x-trace-id" not in server.try_chat("Hello").headers


def test_the_spans_hold_the_reply_s_own_figures(small_flags):
    exports = []
    with http_collector(exports) as port:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}"}
        with Server(*small_flags, "--alias", "mine", "--spec-draft-n-min", "2", "--metrics", env=env) as server:
            first, again = (server.try_chat([user(text, noise(3))], seed=5, top_p=0.5) for text in ("One", "Two"))
            refused = server.try_chat("word " * 5000)
            metrics = server.get("/metrics").text

    def trace(response):
        spans = (span for export in exports for _, span in spans_of(export))
        return {span.name: span for span in spans if span.trace_id.hex() == response.headers["x-trace-id"]}

    spans, usage, timings = trace(first), first.json()["usage"], first.json()["timings"]
    facts = {name: attributes(span) for name, span in spans.items()}
    assert (
        facts["chat mine"].items()
        >= {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "sublet",
            "gen_ai.request.model": "mine",
            "gen_ai.request.max_tokens": 12,
            "gen_ai.request.seed": 5,
            "gen_ai.request.temperature": 0.0,
            "gen_ai.request.top_p": 0.5,
            "gen_ai.response.finish_reasons": ["length"],
            "gen_ai.usage.input_tokens": usage["prompt_tokens"],
            "gen_ai.usage.cache_read.input_tokens": 0,
            "gen_ai.usage.output_tokens": 12,
        }.items()
    )
    assert facts["picture.prepare"].items() >= {"bytes": len(encode(noise(3))), "cached": False}.items()
    assert f"sublet_swap_bytes_total {facts['lease.swap_in']['bytes']}\n" in metrics
    assert facts["lease.swap_in"]["bytes"] > 0 and facts["encode"]["bytes"] > 0 == facts["lease.swap_out"]["bytes"]
    assert facts["prefill"].items() >= {"tokens.cached": 0, "tokens.read": timings["prompt_n"]}.items()
    drafts = {"tokens": 12, "draft.tokens": timings["draft_n"], "draft.accepted": timings["draft_n_accepted"]}
    assert facts["decode"].items() >= drafts.items()
    order = ["picture.prepare", "queue", "lease.wait", "lease.swap_in", "encode", "lease.swap_out", "prefill", "decode"]
    assert sorted(order, key=lambda name: spans[name].end_time_unix_nano) == order
    assert spans["chat mine"].end_time_unix_nano > spans["prefill"].end_time_unix_nano

    spans = trace(again)
    assert attributes(spans["picture.prepare"])["cached"] and attributes(spans["picture.embed"])["cached"]
    assert not spans.keys() & {"lease.wait", "encode"}
    failed = trace(refused)["chat mine"]
    assert (attributes(failed)["error.type"], failed.status.code) == (
        "context_exceeded",
        failed.status.STATUS_CODE_ERROR,
    )


@pytest.mark.skipif(not find("jaeger-all-in-one"), reason="no Jaeger: tests/run installs it where there is micromamba")
def test_a_real_jaeger_finds_the_swap_by_the_id_in_the_reply(small_flags):
    expected = {("sublet-decoder", name) for name in ("queue", "prefill", "decode")}
    expected |= {
        ("sublet-encoder", name)
        for name in ("picture.prepare", "lease.wait", "lease.swap_in", "encode", "lease.swap_out")
    }
    expected |= {("sublet-gateway", "chat mine")}
    with jaeger() as collector, Server(*small_flags, "--alias", "mine", env=collector.env) as server:
        trace = server.try_chat([user("Look", noise(4))]).headers["x-trace-id"]
        wait_until(lambda: collector.spans(trace).keys() >= expected, "Jaeger has every span", 60)
        assert int(collector.spans(trace)["sublet-encoder", "lease.swap_in"]["bytes"]) > 0
