"""Measures Sublet beside llama-server on one NVIDIA card with 80 GB, which holds three servers at once.

Run it from tests/ as `python3 -m gpu.benchmark`. docs/performance.md explains the figures.
"""

import argparse
import json
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from gpu import agreement, card, faults, memory, profiling, speed, tenants
from gpu.rig import Rig
from gpu.servers import Json

PARTS: dict[str, Callable[[Rig], Json]] = {
    "memory": memory.memory,
    "peer-memory": memory.peer_memory,
    "identity": memory.identity,
    "kernels": agreement.decoder,
    "variants": agreement.variants,
    "embeddings": agreement.embeddings,
    "real-embeddings": agreement.real_embeddings,
    "after-pictures": speed.after_pictures,
    "one-client": speed.one_client,
    "four-clients": speed.four_clients,
    "leases": faults.leases,
    "kills": faults.kills,
    "draft-quality": speed.draft_quality,
    "tracing": speed.tracing,
    "modes": tenants.modes,
    "small-cards": tenants.small_cards,
    "dense": tenants.dense,
    "profile": profiling.profile,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--sublet", type=Path, required=True, help="the binary, with libggml-cuda.so beside it")
    parser.add_argument("--peer", type=Path, required=True, help="llama-server")
    parser.add_argument("--models", type=Path, required=True, help="the test models: see docs/performance.md")
    parser.add_argument("--out", type=Path, required=True, help="a folder for results.json and the logs")
    parser.add_argument("--peer-ub", type=int, nargs="+", default=[2048, 512], help="llama-server's micro-batches")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    rig = Rig(args.sublet.resolve(), args.peer.resolve(), args.models, args.out, args.peer_ub)
    results: Json = {"card": card.describe()}
    failed = False
    for part in args.parts:
        start = time.monotonic()
        try:
            results[part] = PARTS[part](rig)
        except Exception:
            # The other parts are still worth the time that the card is held for.
            results[part] = {"failed": traceback.format_exc()}
            failed = True
        print(f"{part}, {time.monotonic() - start:.0f} s: {json.dumps(results[part])[:400]}", flush=True)
        (args.out / "results.json").write_text(json.dumps(results, indent=1))
    sys.exit(failed)


if __name__ == "__main__":
    main()
