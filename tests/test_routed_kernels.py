"""The kernels for routed experts, run on the CPU, against gguf's own reading of each format."""

import ctypes
import subprocess

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Q
from gguf import quants

from harness.cache import ROOT
from models.shaped import ROUTED_FORMATS, quantized

KERNELS = ROOT / "shared/kernels/cuda"
SOURCES = [KERNELS / "arguments.h", ROOT / "tests/harness/cuda_on_cpu.hpp"]
SOURCES += [KERNELS / name for name in ("prelude.cu", "formats.cu", "routed.cu")]
ENTRY = """
template <typename Format> void half(const Routed a) { a.gates ? first_half<Format>(a) : second_half<Format>(a); }

extern "C" void run(const char * weights, const char * gates, const int * chosen, const float * shares,
                    const float * input, float * output, const Codebook * book, const int * sizes) {
    const auto [format, row_bytes, width, rows, tile_rows, used, stride, tokens] = *(const int (*)[8]) sizes;
    const Routed a{{weights, row_bytes}, gates, rows * row_bytes, chosen, shares, input, output,
                   width, rows, tile_rows, used, stride, *book};
    void (*const halves[])(Routed) = {HALVES};
    const Index grid{unsigned(gates ? tokens * used : tokens), unsigned(rows / tile_rows), 1};
    launch(halves[format], grid, {ROUTED_THREADS, 1, 1}, a);
}
""".replace("HALVES", ", ".join(f"half<{kind.name}>" for kind in ROUTED_FORMATS))
EXPERTS, TOKENS, ROWS = 9, 2, 32
# Rounding the inputs to 8 bits gives about 0.005 in each product.
TOLERANCE = 0.015


def codebook(kind):
    """`Codebook` of arguments.h, from gguf's tables."""
    book = np.zeros(2048 + 16, np.uint8)
    if kind in (Q.IQ4_XS, Q.IQ4_NL, Q.MXFP4):
        book[2048:] = np.array((quants.MXFP4 if kind == Q.MXFP4 else quants.IQ4_NL).kvalues).astype(np.uint8)
    elif kind.name.startswith("IQ"):
        getattr(quants, kind.name).init_grid()
        grid = getattr(quants, kind.name).grid[0, 0].astype(np.uint8)
        if kind.name.startswith("IQ2"):
            book[2048:2051], picks = np.unique(grid, return_inverse=True)
            grid = (picks.reshape(-1, 8) << [0, 4, 8, 12, 2, 6, 10, 14]).sum(1).astype(np.uint16).view(np.uint8)
        book[: grid.size] = grid.ravel()
    return book


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    library = tmp_path_factory.mktemp("kernels") / "routed.so"
    source = "".join(f'#include "{path}"\n' for path in SOURCES) + ENTRY
    command = ["g++", "-std=c++20", "-O1", "-fno-strict-aliasing", "-shared", "-fPIC", "-DFORMAT=Q8_0", "-xc++", "-"]
    command += ["-o", library]
    subprocess.run(command, input=source, text=True, check=True)

    def run(kind, weights, gates, chosen, used, shares, inputs, tile_rows):
        output = np.full((TOKENS, ROWS) if gates is None else (TOKENS, used, ROWS), np.nan, np.float32)
        sizes = [
            ROUTED_FORMATS.index(kind),
            weights.shape[-1],
            inputs.shape[-1],
            ROWS,
            tile_rows,
            used,
            EXPERTS,
            TOKENS,
        ]
        arrays = [weights, gates, chosen, shares, inputs, output, codebook(kind), np.array(sizes, np.int32)]
        ctypes.CDLL(library).run(*(None if each is None else each.ctypes for each in arrays))
        return output

    return run


def drawn(kind, width):
    """Experts in the format, and as floats."""
    packed = quantized(kind, (EXPERTS, ROWS, width), unique=True)
    return packed, quants.dequantize(packed, kind).astype(np.float64)


def routing(rng):
    return np.array([rng.permutation(EXPERTS) for _ in range(TOKENS)], np.int32)


def error(result, expected):
    return np.linalg.norm(result - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("kind", "width", "tile_rows"),
    [(kind, *sizes) for kind in ROUTED_FORMATS for sizes in ((256, 16), (2048, 8))] + [(Q.Q6_K, 2304, 8)],
)
def test_the_first_half_gives_each_chosen_experts_activations(run, kind, width, tile_rows):
    rng, used = np.random.default_rng(width), 2
    (ups, up), (gates, gate), chosen = drawn(kind, width), drawn(kind, width), routing(rng)
    inputs = rng.standard_normal((TOKENS, width), np.float32)
    inputs[0, 32:64] = 0
    gated, raised = (np.einsum("terw,tw->ter", each[chosen[:, :used]], inputs) for each in (gate, up))
    result = run(kind, ups, gates, chosen, used, None, inputs, tile_rows)
    assert error(result, gated / (1 + np.exp(-gated)) * raised) < TOLERANCE


@pytest.mark.parametrize(
    ("kind", "used", "width", "tile_rows"),
    [(kind, 8, 512, 8) for kind in ROUTED_FORMATS] + [(Q.IQ4_XS, 8, 512, 16), (Q.Q3_K, 9, 768, 8), (Q.Q3_K, 6, 768, 8)],
)
def test_the_second_half_sums_the_chosen_experts_by_their_shares(run, kind, used, width, tile_rows):
    rng = np.random.default_rng(used)
    (downs, down), chosen = drawn(kind, width), routing(rng)
    inputs, shares = rng.standard_normal((TOKENS, used, width), np.float32), rng.random((TOKENS, used), np.float32)
    result = run(kind, downs, None, chosen, used, shares, inputs, tile_rows)
    assert error(result, np.einsum("terw,tew,te->tr", down[chosen[:, :used]], inputs, shares)) < TOLERANCE
