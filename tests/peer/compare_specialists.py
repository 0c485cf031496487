"""Check that Sublet reranks and fills gaps as llama-server does.

    cd tests && ../.cache/venv/bin/python -m peer.compare_specialists PATH/TO/llama-server

Both serve the same random models. Scores and logprobs must agree, and differ much more between inputs.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

from harness import Server, models
from harness.chat import Json
from peer.compare_prompts import llama_server, post

SIZES = ["-c", "512", "-b", "128", "-ub", "128", "-np", "1", "-t", "1", "-dev", "none", "-fa", "off"]
SEARCH = {"query": "What is a walrus?", "documents": ["A large sea mammal.", "Grüße, мир", "Paint dries. " * 5]}
GAP = {"input_prefix": "def f():\n", "prompt": "    return", "input_suffix": "\nf()"}
GAPS: list[Json] = [
    GAP,
    GAP | {"input_extra": [{"filename": "a.py", "text": "A = 1\n"}, {"text": "B = 2\n"}]},
    GAP | {"input_prefix": "x = 1\n" * 50, "input_suffix": "y = 2\n" * 50, "input_extra": [{"text": "z = 3\n" * 20}]},
    GAP | {"prompt": "", "samplers": ["top_k", "top_p", "infill"], "top_k": 3, "seed": 1, "temperature": 1},
]
# What rounding alone may change of a score, and of a logprob.
SCORE_NOISE, LOGPROB_NOISE = 0.002, 0.02


def agree(name: str, ours: list[float], theirs: list[float], noise: float) -> bool:
    apart, spread = float(np.abs(np.subtract(ours, theirs)).max()), float(np.ptp(theirs))
    print(f"{name}: {apart:.1e} from llama-server's, which spread over {spread:.1e}")
    return apart < noise < spread / 10


def reranks_alike(binary: Path, name: str) -> bool:
    flags = ["-m", str(models.specialist(name)), "--reranking", *SIZES]
    with Server(*flags) as server, llama_server(binary, flags) as url:
        replies = [post(at, "/v1/rerank", SEARCH) for at in (server.url, url)]
    orders = [(reply["usage"], [result["index"] for result in reply["results"]]) for reply in replies]
    ours, theirs = ([result["relevance_score"] for result in reply["results"]] for reply in replies)
    return agree(name, ours, theirs, SCORE_NOISE) and orders[0] == orders[1]


def fills_alike(binary: Path, *more: str) -> bool:
    flags = ["-m", str(models.specialist("coder")), *SIZES, *more]
    fields = {"n_predict": 8, "temperature": 0, "n_probs": 1, "cache_prompt": False}
    with Server(*flags) as server, llama_server(binary, flags) as url:
        sides = [[post(at, "/infill", fields | gap) for gap in GAPS] for at in (server.url, url)]
    texts = [[(reply["prompt"], reply["tokens_evaluated"], reply["content"]) for reply in side] for side in sides]
    if texts[0] != texts[1]:
        print(*texts, sep="\nis not\n")
        return False
    ours, theirs = ([it["logprob"] for reply in side for it in reply["completion_probabilities"]] for side in sides)
    return agree(" ".join(["infill", *more]), ours, theirs, LOGPROB_NOISE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_server", type=Path, help="llama-server, built from the tree in .cache/upstream")
    binary = parser.parse_args().llama_server
    agreed = [reranks_alike(binary, name) for name in ("cross-encoder", "reranker")]
    agreed += [fills_alike(binary), fills_alike(binary, "--spm-infill")]
    sys.exit(0 if all(agreed) else 1)


if __name__ == "__main__":
    main()
