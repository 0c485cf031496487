"""How many drafts the screened output head loses on trained weights. No server has a screen on the CPU, so this is the
method of screen.cu in NumPy, on a server's final states. `test_product_kernels.py` holds the kernels to it.

cd tests && ../.cache/venv/bin/python -m peer.screen
"""

import gguf
import numpy as np

from harness import Server, models
from harness.cache import ROOT

CLASSES = 4096


def scores(head: np.ndarray, states: np.ndarray) -> np.ndarray:
    """The screen's estimate of the logits, each row of them up to a factor."""
    step = np.sqrt((head**2).mean(1, keepdims=True)) + 1e-30
    levels = 2 * np.clip(np.floor(head / step), -2, 1) + 1
    scales = (head**2).sum(1) / ((head * levels).sum(1) + 1e-30)
    result: np.ndarray = np.rint(states * (127 / np.abs(states).max(1, keepdims=True))) @ levels.T * scales
    return result


def candidates(head: np.ndarray, states: np.ndarray, classes: int = CLASSES) -> np.ndarray:
    """For each state, the best token of each class."""
    padded = np.pad(scores(head, states), ((0, 0), (0, -len(head) % classes)), constant_values=-np.inf)
    best: np.ndarray = padded.reshape(len(states), -1, classes).argmax(1) * classes + np.arange(classes)
    return best


def main() -> None:
    model = models.smollm().model
    [table] = (tensor for tensor in gguf.GGUFReader(model).tensors if tensor.name == "token_embd.weight")
    head = gguf.quants.dequantize(table.data, table.tensor_type)
    with Server("-m", model, "--embeddings", "--pooling", "last", "-c", 2048) as server:
        for name in "LICENSE-APACHE", "docs/engine.md", "shared/qwen/src/forward.rs", "tests/gpu/rig.py":
            words = (ROOT / name).read_text().split()
            texts = [" ".join(words[start : start + 8]) for start in range(0, 300, 2)]
            rows = server.post("/v1/embeddings", {"input": texts}).json()["data"]
            states = np.array([row["embedding"] for row in rows], np.float32)
            kept = (candidates(head, states) == (states @ head.T).argmax(1)[:, None]).any(1)
            print(f"{name}: SmolLM2's likeliest token passes the screen at {kept.sum()} of {len(kept)} places")


if __name__ == "__main__":
    main()
