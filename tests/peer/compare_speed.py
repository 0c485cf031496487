"""Time Sublet on the CPU, beside llama-server and beside itself. Run it on an idle machine.

cd tests && ../.cache/venv/bin/python -m peer.compare_speed PATH/TO/llama-server PART...
"""

import argparse
import shutil
import subprocess
import tempfile
from pathlib import Path

from harness import Server, models
from harness.cache import ROOT
from harness.jaeger import jaeger
from harness.server import binary, free_ports
from models.shaped import SMALL, set_draft_dims
from peer.compare_prompts import llama_server

COMMON = ["-c", "4096", "-np", "1", "-t", "2", "-dev", "none"]
# The tests poison the arena, which users do not.
CLEAN = {"SUBLET_POISON_ARENA": ""}


def bench(title: str, *arguments: object) -> None:
    print(f"\n== {title}", flush=True)
    subprocess.run([str(binary()), "bench", *map(str, arguments)], check=True, stderr=subprocess.DEVNULL)


def against_peer(peer: Path) -> None:
    measures = ["--only", "decode,prompt,picture", "--picture-sizes", "512", "--seen-picture-size", "512"]
    small = [*models.small().flags, "--spec-type", "draft-mtp", "--spec-draft-n-max", "3"]
    for title, flags in ("SmolVLM", [*models.smolvlm().flags]), ("the small model", small):
        with Server(*flags, *COMMON, env=CLEAN) as server, llama_server(peer, [*flags, *COMMON]) as url:
            bench(title, server.url, url, *measures, "--tokens", 200, "--prompt-tokens", 1024)


def draft_quality(_: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = Path(shutil.copy(models.generated("silent", "tests/models/shaped.py", "--small").model, folder))
        for dims in (1, 8, 16, SMALL.width):
            set_draft_dims(model, dims, SMALL.width)
            with Server("-m", model, *COMMON, env=CLEAN) as server:
                measures = ["--only", "decode-greedy", "--tokens", "800", "--runs", "9"]
                bench(f"a head that sees {dims} dimensions", server.url, "--compare-drafts", *measures)


def look_ups(_: Path) -> None:
    with Server("-m", models.smollm().model, *COMMON, "--spec-type", "ngram-simple", env=CLEAN) as server:
        for prompts in ("edits.jsonl", "prose.txt"):
            measures = ["--only", "decode", "--tokens", "200", "--prompts", ROOT / "tests/prompts" / prompts]
            bench(prompts, server.url, "--compare-drafts", *measures)


def tracing(_: Path) -> None:
    flags = ["-m", models.small().model, *COMMON, "-t", "1", "--spec-type", "none"]
    with jaeger() as collector, Server(*flags, env=CLEAN) as untraced:
        dead = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_ports(1)[0]}"}
        for title, env in {"traced": collector.env, "a dead collector": dead, "untraced, for the noise": {}}.items():
            with Server(*flags, env=CLEAN | env) as server:
                bench(title, server.url, untraced.url, "--only", "decode-greedy", "--tokens", 200, "--runs", 61)


PARTS = {"peer": against_peer, "draft-quality": draft_quality, "look-ups": look_ups, "tracing": tracing}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "llama_server", type=Path, help="llama-server, built for the same instructions; or another build of Sublet"
    )
    parser.add_argument("parts", nargs="+", choices=PARTS)
    args = parser.parse_args()
    for part in args.parts:
        PARTS[part](args.llama_server)


if __name__ == "__main__":
    main()
