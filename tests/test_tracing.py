"""One trace across the three services, as an OTLP collector receives it."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from harness import Server, user
from harness.chat import chat_body, events
from harness.pictures import encode, noise
from harness.rpc import protos
from harness.server import free_ports

SECRET = "the-password-is-swordfish"
KEY = "key-0f-the-caller"
CALLER = "00f067aa0ba902b7"
TRACES = {"http": "11" * 16, "grpc": "22" * 16}


@contextlib.contextmanager
def http_collector(exports):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path == "/v1/traces":
                exports.append(otlp.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        yield collector.server_port
        collector.shutdown()


@contextlib.contextmanager
def grpc_collector(exports):
    class Service(otlp_grpc.TraceServiceServicer):
        def Export(self, request, context):
            exports.append(request)
            return otlp.ExportTraceServiceResponse()

    collector = grpc.server(ThreadPoolExecutor(3))
    otlp_grpc.add_TraceServiceServicer_to_server(Service(), collector)
    port = collector.add_insecure_port("127.0.0.1:0")
    collector.start()
    yield port
    collector.stop(None)


def headers(via):
    return {"traceparent": f"00-{TRACES[via]}-{CALLER}-01", "authorization": f"Bearer {KEY}"}


def ask_both_ways(server):
    body = chat_body([user(SECRET, noise(1))], stream=True)
    assert list(events(server.post("/v1/chat/completions", body, headers=headers("http"))))[-1] == "[DONE]"
    content = [{"text": SECRET}, {"image": encode(noise(2))}]
    with grpc.insecure_channel(server.grpc_address) as channel:
        request = protos().ChatRequest(messages=[{"content": content}], options={"max_tokens": 4})
        protos().InferenceStub(channel).Chat(request, metadata=list(headers("grpc").items()))


@pytest.mark.parametrize(("protocol", "collector"), [(None, http_collector), ("grpc", grpc_collector)])
def test_a_request_is_one_tree_of_spans_under_its_caller_s_and_holds_no_secret(small_flags, protocol, collector):
    exports = []
    with collector(exports) as port:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}", "SUBLET_LOG": "debug"}
        env |= {"OTEL_EXPORTER_OTLP_PROTOCOL": protocol} if protocol else {}
        # Each service sends its last spans as it stops.
        with Server(*small_flags, "--api-key", KEY, env=env) as server:
            ask_both_ways(server)

    spans = [
        (next(a.value.string_value for a in batch.resource.attributes if a.key == "service.name"), span)
        for export in exports
        for batch in export.resource_spans
        for scope in batch.scope_spans
        for span in scope.spans
    ]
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
