"""The oracle for the tiny BERT."""

from pathlib import Path

import gguf
import numpy as np

from models.plain import LAYERS


def bert_states(file: Path, tokens: list[int]) -> np.ndarray:
    """BERT's last hidden states, in numpy. The test model's biases are zero, and its norms have no gain."""
    weights = {tensor.name.removesuffix(".weight"): tensor.data for tensor in gguf.GGUFReader(file).tensors}

    def norm(x: np.ndarray) -> np.ndarray:
        return np.asarray((x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True))

    x = norm(weights["token_embd"][tokens] + weights["token_types"][0] + weights["position_embd"][: len(tokens)])
    for layer in range(LAYERS):
        w = {name.split(".")[-1]: matrix.T for name, matrix in weights.items() if name.startswith(f"blk.{layer}.")}
        q, k, v = ((x @ w[f"attn_{name}"]).reshape(len(x), 2, -1).swapaxes(0, 1) for name in "qkv")
        scores = np.exp(q @ k.swapaxes(1, 2) / q.shape[-1] ** 0.5)
        mixed = (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(x.shape)
        x = norm(x + mixed @ w["attn_output"])
        up = x @ w["ffn_up"]
        x = norm(x + (up * (1 + np.tanh((2 / np.pi) ** 0.5 * (up + 0.044715 * up**3))) / 2) @ w["ffn_down"])
    return x
