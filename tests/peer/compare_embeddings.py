"""Check that Sublet makes the same embeddings as llama-server does.

    cd tests && ../.cache/venv/bin/python -m peer.compare_embeddings PATH/TO/llama-server

Both serve random Llama, BERT and Qwen3.6 models with each pooling, and Gemma with sounds. The inputs must lie much
further from each other than from their own vectors in the other server.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

from harness import Server, models, picture_part, pictures, text_part
from harness.sounds import chord, encode, sound_part
from peer.compare_prompts import llama_server, post
from peer.upstream_suite import model_folder

TEXTS: list[object] = ["A short text.", "Grüße, мир, 世界", "Once upon a time, there was a long story. " * 8]
# The distance of two unit vectors that differ by rounding alone.
NOISE = 0.01


def vectors(url: str, inputs: list[object]) -> np.ndarray:
    return np.array([entry["embedding"] for entry in post(url, "/v1/embeddings", {"input": inputs})["data"]])


def check(binary: Path, name: str, pooling: str) -> bool:
    folder, inputs = model_folder(), TEXTS
    flags = ["-m", str(folder / f"{name}.gguf"), "--embeddings", "--pooling", pooling, "--spec-type", "none"]
    flags += ["-c", "512", "-np", "1", "-t", "1", "-dev", "none", "-fa", "off"]
    # llama-server pools only the last pass of a prompt, and a picture gets passes of its own there.
    if name == "model" and pooling == "last":
        flags += ["--mmproj", str(folder / "mmproj.gguf")]
        inputs = [*TEXTS, {"content": [text_part("See"), picture_part(pictures.card()), text_part("here")]}]
    if name == "sounds":
        flags += ["-m", str(models.family("gemma").model), "--mmproj", str(models.audio("conformer"))]
        inputs = [{"content": [sound_part(encode(chord(seed, 0.4)))]} for seed in range(3)]
    with Server(*flags) as server, llama_server(binary, flags) as url:
        ours, theirs = vectors(server.url, inputs), vectors(url, inputs)
    apart, others = (float(np.linalg.norm(ours - np.roll(theirs, by, axis=0), axis=1).max()) for by in (0, 1))
    print(f"{name}, {pooling}: {apart:.1e} from llama-server's, and {others:.1e} from another text's")
    # A causal model's first state is that of its start token, whatever the text.
    return apart < NOISE and (others > 10 * NOISE or (pooling == "cls" and name != "bert"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_server", type=Path, help="llama-server, built from the tree in .cache/upstream")
    binary = parser.parse_args().llama_server
    agreed = [check(binary, name, kind) for name in ("llama", "bert", "model") for kind in ("mean", "cls", "last")]
    agreed.append(check(binary, "sounds", "last"))
    sys.exit(0 if all(agreed) else 1)


if __name__ == "__main__":
    main()
