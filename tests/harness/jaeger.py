"""A real Jaeger. The one that conda-forge has is older than OTLP, so a bridge hands it the spans in Zipkin's form."""

import contextlib
import json
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import requests
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from harness.chat import Json
from harness.programs import program, running
from harness.server import PATIENCE, free_ports

# Jaeger opens all of these, and by default on every interface.
LISTENERS = (
    *("admin.http.", "collector.grpc-server.", "collector.http-server.", "collector.zipkin.", "http-server."),
    *("processor.jaeger-binary.server-", "processor.jaeger-compact.server-", "processor.zipkin-compact.server-"),
    *("query.grpc-server.", "query.http-server."),
)


def plain(value: AnyValue) -> Any:
    kind = value.WhichOneof("value")
    return [plain(item) for item in value.array_value.values] if kind == "array_value" else getattr(value, str(kind))


def attributes(owner: Span | Resource) -> Json:
    return {item.key: plain(item.value) for item in owner.attributes}


def spans_of(export: ExportTraceServiceRequest) -> Iterator[tuple[str, Span]]:
    """Each span, after the name of its service."""
    for batch in export.resource_spans:
        for scope in batch.scope_spans:
            yield from ((attributes(batch.resource)["service.name"], span) for span in scope.spans)


def zipkin_span(service: str, span: Span) -> Json:
    tags = {key: value if isinstance(value, str) else json.dumps(value) for key, value in attributes(span).items()}
    return ({"parentId": span.parent_span_id.hex()} if span.parent_span_id else {}) | {
        "traceId": span.trace_id.hex(),
        "id": span.span_id.hex(),
        "name": span.name,
        "timestamp": span.start_time_unix_nano // 1000,
        "duration": max(1, (span.end_time_unix_nano - span.start_time_unix_nano) // 1000),
        "localEndpoint": {"serviceName": service},
        "tags": tags,
    }


@dataclass
class Jaeger:
    url: str
    # What makes a server export to it.
    env: dict[str, str]

    def spans(self, trace_id: str) -> dict[tuple[str, str], Json]:
        """From the query API: the tags of each span that has arrived, by its service and its name."""
        traces = requests.get(f"{self.url}/api/traces/{trace_id}", timeout=PATIENCE).json()["data"] or []
        return {
            (trace["processes"][span["processID"]]["serviceName"], span["operationName"]): {
                tag["key"]: tag["value"] for tag in span["tags"]
            }
            for trace in traces
            for span in trace["spans"]
        }


@contextlib.contextmanager
def jaeger() -> Iterator[Jaeger]:
    addresses = {name: f"127.0.0.1:{port}" for name, port in zip(LISTENERS, free_ports(len(LISTENERS)), strict=True)}
    url, zipkin = f"http://{addresses['query.http-server.']}", f"http://{addresses['collector.zipkin.']}/api/v2/spans"

    class Bridge(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            export = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            spans = [zipkin_span(*each) for each in spans_of(export)]
            requests.post(zipkin, json=spans, timeout=PATIENCE).raise_for_status()
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

    flags = [f"--{name}host-port={address}" for name, address in addresses.items()]
    with (
        running(program("jaeger-all-in-one"), *flags, ready=url),
        ThreadingHTTPServer(("127.0.0.1", 0), Bridge) as bridge,
    ):
        threading.Thread(target=bridge.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{bridge.server_port}"
        try:
            yield Jaeger(url, {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_BSP_SCHEDULE_DELAY": "100"})
        finally:
            bridge.shutdown()
