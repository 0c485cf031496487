"""Sublet's speed beside llama-server's. The servers of a comparison run at the same time and take turns."""

import json
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer
from statistics import median
from threading import Thread

from gpu.rig import LEASE, SUBLET_FLAGS, Rig
from gpu.servers import Json, letters, new_picture, text
from models.shaped import DRAFT_DIMS, set_draft_dims

SINGLE = (
    "decode-greedy,decode-sampled,deep-greedy,deep-sampled,prompt,picture-64,picture-1024,picture-2048,seen-picture"
)
RUNS = "--runs 3 --tokens 600"
SAME_CACHE = "-c 262144 -ctk q4_0 -ctv q4_0 -fa on"


def after_pictures(rig: Rig) -> Json:
    """Decoding before any picture, after one and with no mmproj, and llama-server's default MTP."""
    flags = f"{SUBLET_FLAGS} -ub 2048"
    starting = [rig.sublet(flags), rig.sublet(flags, vision=False), rig.peer("-np 1 -ub 512")]
    with ExitStack() as stack:
        vision, text_only, peer = [stack.enter_context(each) for each in starting]
        for server in starting:
            server.speed(300)
        speeds: dict[str, list[float]] = {"sublet": [], "after a picture": [], "no mmproj": [], "peer": []}
        for _ in range(7):
            speeds["sublet"].append(vision.speed(300))
            vision.chat([new_picture(512), text(letters(20))], 1)
            speeds["after a picture"].append(vision.speed(300))
            speeds["no mmproj"].append(text_only.speed(300))
            speeds["peer"].append(peer.speed(300))
    return {name: {"median": median(each), "runs": each} for name, each in speeds.items()}


def against_peer(rig: Rig, measures: str, sublet_flags: str, peer_flags: str) -> Json:
    """Against llama-server sampling on the device, at each of its micro-batches."""
    starting = [rig.sublet(f"{SAME_CACHE} {LEASE} {sublet_flags}")]
    starting += [rig.peer(f"{peer_flags} -bs -ub {rows}") for rows in rig.peer_micro_batches]
    with ExitStack() as stack:
        sublet, first, *others = [stack.enter_context(each) for each in starting]
        reports = (
            rig.bench(servers, f"--only {measures} {RUNS}") for servers in [[sublet, first], *([o] for o in others)]
        )
        return {f"-ub {rows}": report for rows, report in zip(rig.peer_micro_batches, reports, strict=True)}


def one_client(rig: Rig) -> Json:
    return against_peer(rig, SINGLE, "-np 1", "-np 1")


def four_clients(rig: Rig) -> Json:
    return against_peer(rig, "clients,picture-1024,gap", "-np 4", "-np 4 -kvu")


class Collector(BaseHTTPRequestHandler):
    """Takes spans, and counts those of decoding."""

    decodes = 0

    def do_POST(self) -> None:
        # A span's name is field 5 of its message.
        Collector.decodes += self.rfile.read(int(self.headers["content-length"])).count(b"\x2a\x06decode")
        self.send_response(200)
        self.send_header("content-length", "0")
        self.end_headers()


def tracing(rig: Rig) -> Json:
    """Decoding with traces exported, against decoding without."""
    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        Thread(target=collector.serve_forever, daemon=True).start()
        traced = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}"}
        starting = [rig.sublet(f"{SAME_CACHE} -np 1", vision=False, env=env) for env in (traced, None)]
        with ExitStack() as stack:
            stack.callback(collector.shutdown)
            servers = [stack.enter_context(each) for each in starting]
            report = rig.bench(servers, "--only decode-greedy --tokens 300 --runs 15")
    if not Collector.decodes:
        raise RuntimeError("no span of decoding was exported")
    return report | {"decode_spans": Collector.decodes}


def draft_quality(rig: Rig) -> Json:
    """Drafting on against off, with heads from useless to perfect. It rewrites the head in the model file."""
    results = {}
    try:
        for dims in (1, 14, 2048):
            set_draft_dims(rig.models / "model.gguf", dims)
            with rig.sublet(f"{SAME_CACHE} -np 1", vision=False) as server:
                results[f"{dims} dimensions"] = rig.bench(
                    [server], "--compare-drafts --only decode-greedy --runs 3 --tokens 600"
                )
            print(dims, "dimensions:", json.dumps(results[f"{dims} dimensions"]["measures"]), flush=True)
    finally:
        set_draft_dims(rig.models / "model.gguf", DRAFT_DIMS)
    return results
