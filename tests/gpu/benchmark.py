"""Measures Sublet beside llama-server on one card with 80 GB. docs/contributing.md lists the parts."""

import argparse
import os
from functools import partial
from pathlib import Path

from gpu.comparison import table
from gpu.parts import Parts
from gpu.rig import Rig, argument_parser
from models.shaped import MIXES


def run(rig: Rig, args: argparse.Namespace) -> None:
    parts, names = Parts(rig, args).by_name(), list[str]()
    for name in args.parts:
        names += MIXES if name == "mixes" else [name]
    if unknown := [name for name in names if name not in parts]:
        raise SystemExit(f"there is no part {unknown[0]}; choose from {', '.join(parts)}, or mixes")
    queue = list({parts[name]: name for name in names}.items())
    rig.models.order(model for (model, _), _ in queue)
    while queue and not rig.is_late:
        (model, step), name = queue.pop(0)
        rig.attempt(name, step)
        rig.stop_servers()
        if model not in args.keep and all(model != later for (later, _), _ in queue):
            rig.models.discard(model)
    tables = "\n".join(table(*each) for each in rig.results.get("tables", {}).items())
    rig.file(".txt").write_text(tables)
    print(tables, flush=True)


def main() -> None:
    parser = argument_parser(__doc__, seconds=1200)
    parser.add_argument("parts", nargs="+", help="in this order; short, long and video share their servers")
    parser.add_argument("--peer", type=Path, help="llama-server; without it Sublet is measured alone")
    parser.add_argument("--peer-ub", type=int, default=2048, help="its micro-batch for Qwen")
    parser.add_argument("--runs", type=int, default=3, help="of a quick measure; a slow one has one less")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="where the CPU computes")
    parser.add_argument(
        "--keep", nargs="+", default=[], metavar="MODEL", help="do not delete these after their last part"
    )
    args = parser.parse_args()
    rig = Rig(args, "benchmark")
    rig.run(partial(run, rig, args), args.seconds)


if __name__ == "__main__":
    main()
