"""The gated delta rule's kernels, run on the CPU, against the recurrence in NumPy."""

from math import ceil

import numpy as np
import pytest

from harness.cpu_kernels import CpuKernels, error, floats, sigmoid, unwritten

HEAD, CHUNK = 128, 32


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    files = ["arguments.h", "prelude.cu", "delta_net.cu", "delta_chunks.cu"]
    return CpuKernels(tmp_path_factory.mktemp("kernels") / "delta.so", files)


def recurrence(state, queries, keys, values, log_decay, beta):
    """Of one head: its outputs, and its last state."""
    outputs = []
    for query, key, value, decay, strength in zip(queries, keys, values, np.exp(log_decay), beta, strict=True):
        state = state * decay
        state = state + np.outer(strength * (value - state @ key), key)
        outputs.append(state @ query / HEAD**0.5)
    return np.array(outputs), state


@pytest.mark.parametrize(
    ("is_chunked", "tokens", "key_heads", "heads", "likeness"),
    [(True, 75, 2, 4, 0), (True, 64, 1, 5, 10), (False, 37, 2, 4, 0)],
)
def test_the_rule_is_the_recurrence_also_for_keys_that_repeat_and_heads_that_forget_at_once(
    kernels, is_chunked, tokens, key_heads, heads, likeness
):
    rng = np.random.default_rng(tokens)
    mixed = floats(rng, tokens, 2 * key_heads + heads, HEAD)
    units = mixed[:, : 2 * key_heads]
    units += likeness * floats(rng, HEAD)
    units /= np.linalg.norm(units, axis=-1, keepdims=True)
    (alpha, beta), bias, rate = floats(rng, 2, tokens, heads) * 3, floats(rng, heads), -np.geomspace(1e-4, 300, heads)
    states = np.stack([unwritten((heads, HEAD, HEAD)), floats(rng, heads, HEAD, HEAD)])
    output, rows = unwritten((tokens, heads, HEAD)), np.array([[1], [0]], np.int32)
    rule = {"state.rows": states, "state.stride": states[0].size, "state.from": rows[0], "state.to": rows[1]}
    rule |= {"state.snapshot_count": 1, "mixed": mixed, "alpha": alpha, "beta": beta, "alpha_bias": bias}
    rule |= {
        "rate": rate.astype(np.float32),
        "output": output,
        "heads": heads,
        "key_heads": key_heads,
        "tokens": tokens,
    }
    if is_chunked:
        chunks, fields = ceil(tokens / CHUNK), {f"rule.{name}": value for name, value in rule.items()}
        fields |= {"keys": unwritten((chunks, key_heads, 8704), np.float16), "mixes": unwritten((chunks, heads, 1344))}
        kernels.launch("delta_solve", (chunks, key_heads), (128,), fields)
        kernels.launch("delta_chunks", (2, heads), (128,), fields)
    else:
        kernels.launch("delta_rule", (4, heads), (128,), rule)
    log_decay, tolerance = rate * np.logaddexp(0, alpha + bias), 0.002 if is_chunked else 1e-4
    for head in range(heads):
        parts = (mixed[:, at] for at in (head % key_heads, key_heads + head % key_heads, 2 * key_heads + head))
        outputs, state = recurrence(states[1, head], *parts, log_decay[:, head], sigmoid(beta[:, head]))
        assert error(output[:, head], outputs) < tolerance and error(states[0, head], state) < tolerance
