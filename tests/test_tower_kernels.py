"""The kernels between a vision tower's products, run on the CPU, against NumPy."""

from math import ceil, pi

import numpy as np
import pytest

from harness.cpu_kernels import CpuKernels, error, floats, unwritten


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    return CpuKernels(tmp_path_factory.mktemp("kernels") / "tower.so", ["arguments.h", "prelude.cu", "elements.cu"])


@pytest.mark.parametrize("afterwards", ["nothing", "gelu", "residual"])
def test_a_bias_is_added_to_each_row_before_the_next_step(kernels, afterwards):
    rng = np.random.default_rng(1)
    (rows, residual), bias = floats(rng, 2, 9, 132) * 3, floats(rng, 132)
    rows[0, :2] = -1e20, 300
    x = (rows + bias).astype(np.float64)
    expected, more = {
        "nothing": (x, {}),
        "gelu": (x / 2 * (1 + np.tanh((2 / pi) ** 0.5 * (x + 0.044715 * x**3))), {"with_gelu": 1}),
        "residual": (x + residual, {"residual": residual}),
    }[afterwards]
    argument = {"left": rows, "right": bias, "output": rows, "count": rows.size, "right_count": bias.size}
    kernels.launch("add_rows", (ceil(rows.size / 1024),), (256,), argument | more)
    assert np.allclose(rows, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("width", [1152, 36])
def test_the_layer_norm_holds_for_rows_that_are_far_from_zero_or_flat(kernels, width):
    rng = np.random.default_rng(width)
    rows, (weight, bias) = floats(rng, 8, width), floats(rng, 2, width)
    rows[1] += 100
    rows[2] = 0
    x = rows.astype(np.float64)
    expected = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6) * weight + bias
    argument = {"input": rows, "weight": weight, "bias": bias, "output": rows, "width": width, "epsilon": 1e-6}
    kernels.launch("layer_norm", (2,), (128,), argument | {"rows": 7})
    assert error(rows[:7], expected[:7]) < 1e-5
    assert np.array_equal(rows[7], x[7])


@pytest.mark.parametrize(("size", "heads", "threads"), [(72, 16, 160), (128, 5, 64)])
def test_rope_turns_half_of_the_pairs_with_the_row_and_half_with_the_column(kernels, size, heads, threads):
    rng, tokens, pairs = np.random.default_rng(size), 5, size // 2
    keys, places = floats(rng, tokens, 3, heads, size)[:, 1], rng.integers(0, 200, (2, tokens), np.int32)
    frequencies = 1e4 ** -(np.arange(pairs // 2) / (pairs // 2))
    angles = np.concatenate([np.outer(place, frequencies) for place in places], -1)[:, None]
    expected = (keys[..., :pairs] + 1j * keys[..., pairs:]) * np.exp(1j * angles)
    output = unwritten(keys.shape)
    argument = {"input": keys, "places": places, "output": output, "heads": heads, "ratio": frequencies[1]}
    argument |= {"head_stride": size, "token_stride": 3 * heads * size, "pairs": pairs, "row_pairs": pairs // 2}
    kernels.launch("grid_rope", (tokens,), (threads,), argument)
    assert error(output, np.concatenate([expected.real, expected.imag], -1)) < 1e-4
