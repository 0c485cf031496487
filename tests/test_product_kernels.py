"""The kernels that multiply quantized weights, run on the CPU, against gguf's own reading of each format."""

from math import ceil

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Q
from gguf import quants

from harness.cpu_kernels import CpuKernels, error, floats, sigmoid, unwritten
from models.shaped import KERNEL_FORMATS, quantized
from peer import screen

FILES = ["arguments.h", "prelude.cu", "products.cu", "rounding.cu", "routing.cu"]
FILES += ["formats.cu", "routed.cu", "matmul.cu", "grouped.cu", "screen.cu"]
# A server compiles a module for each format. Here one library has them all.
TEMPLATES = {
    "routed_up": ("Routed", "first_half<{}>"),
    "routed_down": ("Routed", "second_half<{}>"),
    "matmul_1": ("Matmul", "multiply_tiles<{}, 1>"),
    "grouped_up": ("Grouped", "multiply_group<{}, true>"),
}
# Rounding the inputs to 8 bits gives about 0.005 in each product, and rounding both sides to halves 0.0004.
BYTES_TOLERANCE, HALVES_TOLERANCE = 0.015, 0.002
DEFAULT = Q.Q6_K


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    more = "".join(
        f"KERNEL() {kernel}_{kind.name}(const {struct} a) {{ {body.format(kind.name)}(a); }}\n"
        for kind in KERNEL_FORMATS
        for kernel, (struct, body) in TEMPLATES.items()
    )
    return CpuKernels(tmp_path_factory.mktemp("kernels") / "products.so", FILES, more, FORMAT=DEFAULT.name)


def named(kernel, kind):
    return kernel if kind == DEFAULT else f"{kernel}_{kind.name}"


def codebook(kind):
    """The fields of arguments.h's `Codebook`, from gguf's tables."""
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
    names = [*(f"codebook.grid[{i}]" for i in range(512)), *(f"codebook.levels[{i}]" for i in range(4))]
    return dict(zip(names, book.view(np.uint32), strict=True))


def drawn(kind, *shape):
    """Weights in the format, and as floats."""
    packed = quantized(kind, shape, unique=True)
    return packed, quants.dequantize(packed, kind).astype(np.float64)


def silu(x):
    return x * sigmoid(x)


def routing(rng, tokens, experts, used):
    return np.array([rng.permutation(experts)[:used] for _ in range(tokens)], np.int32)


def routed(kernels, kernel, kind, grid, weights, fields):
    sizes = {"weights.row_bytes": weights.shape[2], "expert_bytes": weights[0].size, "rows": weights.shape[1]}
    kernels.launch(named(kernel, kind), grid, (256,), {"weights.data": weights} | sizes | fields | codebook(kind))


@pytest.mark.parametrize(
    ("kind", "width", "tile_rows"),
    [(kind, *sizes) for kind in KERNEL_FORMATS for sizes in ((256, 16), (2048, 8))] + [(Q.Q6_K, 2304, 8)],
)
def test_the_first_half_of_a_few_tokens_experts_gives_their_activations(kernels, kind, width, tile_rows):
    rng, (tokens, used, rows) = np.random.default_rng(width), (2, 2, 32)
    (ups, up), (gates, gate) = drawn(kind, 9, rows, width), drawn(kind, 9, rows, width)
    chosen, inputs, output = routing(rng, tokens, 9, used), floats(rng, tokens, width), unwritten((tokens, used, rows))
    inputs[0, 32:64] = 0
    fields = {"gates": gates, "chosen": chosen, "input": inputs, "output": output}
    fields |= {"width": width, "tile_rows": tile_rows, "used": used}
    routed(kernels, "routed_up", kind, (tokens * used, rows // tile_rows), ups, fields)
    gated, raised = (np.einsum("terw,tw->ter", each[chosen], inputs) for each in (gate, up))
    assert error(output, silu(gated) * raised) < BYTES_TOLERANCE


@pytest.mark.parametrize(
    ("kind", "used", "width", "tile_rows"),
    [(kind, 8, 512, 8) for kind in KERNEL_FORMATS] + [(Q.IQ4_XS, 8, 512, 16), (Q.Q3_K, 9, 768, 8), (Q.Q3_K, 6, 768, 8)],
)
def test_the_second_half_sums_them_by_their_shares(kernels, kind, used, width, tile_rows):
    rng, (tokens, rows) = np.random.default_rng(used), (2, 32)
    (downs, down), chosen, output = (
        drawn(kind, 9, rows, width),
        routing(rng, tokens, 9, used),
        unwritten((tokens, rows)),
    )
    inputs, shares = floats(rng, tokens, used, width), rng.random((tokens, used), np.float32)
    fields = {"chosen": chosen, "shares": shares, "input": inputs, "output": output}
    fields |= {"width": width, "tile_rows": tile_rows, "used": used}
    routed(kernels, "routed_down", kind, (tokens, rows // tile_rows), downs, fields)
    assert error(output, np.einsum("terw,tew,te->tr", down[chosen], inputs, shares)) < BYTES_TOLERANCE


def rounded(kernels, inputs, fields):
    tokens, width = inputs.shape
    halves = unwritten((ceil(tokens / 8) * 8, ceil(width / 2048) * 2048), np.float16)
    fields = {"input": inputs, "halves": halves, "width": width} | fields
    kernels.launch("round_input", (ceil(width / 2048), tokens), (256,), fields)
    return halves


def multiplied(kernels, kind, matrices, halves, tokens, addends=()):
    """Each matrix's product."""
    rows, octets = [len(matrix) for matrix in matrices], 1 << (ceil(tokens / 8) - 1).bit_length()
    output, width = unwritten(tokens * sum(rows)), gguf.quant_shape_from_byte_shape(matrices[0].shape, kind)[1]
    fields = {"input": halves, "output": output, "width": width, "tokens": tokens} | codebook(kind)
    tile_ends = np.cumsum([*rows, 0, 0, 0])[:4] // 16
    for name, values in ("weights", matrices), ("tile_ends", tile_ends), ("addends", addends):
        fields |= {f"{name}[{index}]": value for index, value in enumerate(values)}
    kernels.launch(named(f"matmul_{octets}", kind), (min(2, sum(rows) // 16),), (256,), fields)
    return [part.reshape(tokens, -1) for part in np.split(output, tokens * np.cumsum(rows[:-1], dtype=int))]


@pytest.mark.parametrize(
    ("kind", "width", "tokens"),
    [(kind, 4864, 3) for kind in KERNEL_FORMATS]
    + [(DEFAULT, *it) for it in ((256, 8), (2048, 13), (2304, 17), (512, 32))],
)
def test_a_matmul_multiplies_several_matrices_with_a_few_tokens(kernels, kind, width, tokens):
    inputs = floats(np.random.default_rng(tokens), tokens, width)
    # Some activations of trained models are beyond the range of halves.
    inputs[-1] *= 1e5
    packed, matrices = zip(*(drawn(kind, rows, width) for rows in (16, 48, 16)), strict=True)
    results = multiplied(kernels, kind, packed, rounded(kernels, inputs, {}), tokens)
    for result, matrix in zip(results, matrices, strict=True):
        assert max(map(error, result, inputs @ matrix.T)) < HALVES_TOLERANCE


@pytest.mark.parametrize("width", [512, 2304])
def test_a_matmuls_input_is_normed_or_gated_and_weighed_and_its_output_added_to(kernels, width):
    rng, tokens = np.random.default_rng(width), 5
    (inputs, gate), norm, (packed, matrix) = (
        floats(rng, 2, tokens, width),
        floats(rng, width),
        drawn(DEFAULT, 16, width),
    )
    normed = unwritten((tokens, width))
    halves = rounded(kernels, inputs, {"norm": norm, "floats": normed, "epsilon": 0.1})
    assert error(normed, inputs / np.sqrt((inputs**2).mean(1, keepdims=True) + 0.1) * norm) < 1e-5
    assert error(multiplied(kernels, DEFAULT, [packed], halves, tokens)[0], normed @ matrix.T) < HALVES_TOLERANCE

    weighed, weigher, addends = (
        floats(rng, tokens, 2 * width),
        floats(rng, 2 * width) / 40,
        floats(rng, 2, tokens, 16) / 4,
    )
    fields = {"gate": gate, "weigher.data": weigher, "weighed": weighed, "weighed_width": 2 * width}
    [result] = multiplied(kernels, DEFAULT, [packed], rounded(kernels, inputs, fields), tokens, addends)
    expected = silu(gate) * inputs @ matrix.T * sigmoid(weighed @ weigher)[:, None] + addends.sum(0)
    assert error(result, expected) < HALVES_TOLERANCE


@pytest.mark.parametrize(("experts", "used"), [(256, 8), (512, 10), (11, 8), (2, 2)])
def test_the_likeliest_experts_are_chosen_and_a_nan_chooses_none_that_is_not_there(kernels, experts, used):
    logits = floats(np.random.default_rng(experts), 6, experts) * 3
    logits[1], logits[2], logits[3] = 1.5, logits[2] - 200, logits[3].round() + 0.5
    logits[5] = np.full(experts, -1, np.int32).view(np.float32)
    chosen, shares = unwritten((6, used), np.int32), unwritten((6, used))
    fields = {"logits": logits, "chosen": chosen, "shares": shares, "experts": experts, "used": used, "tokens": 6}
    kernels.launch("choose_experts", (2,), (128,), fields)
    assert (chosen == np.argsort(-logits, kind="stable")[:, :used]).all()
    weights = np.exp(np.take_along_axis(logits[:5], chosen[:5], 1).astype(np.float64))
    assert error(shares[:5], weights / weights.sum(1, keepdims=True)) < 1e-5


def grouped(kernels, chosen, inputs, experts):
    count = chosen.size // 64 + experts
    groups, picks = unwritten((count, 3), np.int32), unwritten(chosen.size, np.int32)
    halves = unwritten(inputs.shape, np.float16)
    fields = {"chosen": chosen, "input": inputs, "groups": groups, "picks": picks, "halves": halves}
    fields |= {"pick_count": chosen.size, "group_count": count, "input_count": inputs.size}
    kernels.launch("group_picks", (1 + ceil(inputs.size / 8192),), (1024,), fields)
    return groups, picks, halves


def group_products(kernels, kernel, kind, matrices, grouping, output, used, which=0):
    (groups, picks, inputs), rows = grouping, matrices[0].shape[1]
    fields = {"weights[0]": matrices[0], "weights[1]": matrices[1], "expert_bytes": matrices[0].strides[0]}
    fields |= {"groups": groups, "picks": picks, "input": inputs, "output": output}
    fields |= {"width": inputs.shape[-1], "rows": rows, "used": used, "which": which} | codebook(kind)
    kernels.launch(named(kernel, kind), (rows // 64, len(groups)), (128,), fields)


@pytest.mark.parametrize("kind", KERNEL_FORMATS)
def test_a_prompts_experts_read_each_format(kernels, kind):
    rng, (tokens, width, rows) = np.random.default_rng(0), (5, 768, 64)
    (gates, gate), (ups, up) = drawn(kind, 2, rows, width), drawn(kind, 2, rows, width)
    chosen, inputs, output = (
        routing(rng, tokens, 2, 1),
        floats(rng, tokens, width),
        unwritten((tokens, rows), np.float16),
    )
    group_products(kernels, "grouped_up", kind, (gates, ups), grouped(kernels, chosen, inputs, 2), output, 1)
    gated, raised = (np.einsum("trw,tw->tr", each[chosen[:, 0]], inputs) for each in (gate, up))
    assert error(16 * output.astype(np.float32), silu(gated) * raised) < HALVES_TOLERANCE


def test_gate_and_up_may_be_in_two_formats(kernels):
    rng, (tokens, width, rows), kinds = np.random.default_rng(3), (3, 256, 128), (Q.IQ3_S, DEFAULT)
    packed, matrices = zip(*(drawn(kind, 2, rows, width) for kind in kinds), strict=True)
    chosen, inputs = routing(rng, tokens, 2, 1), floats(rng, tokens, width)
    grouping, output, halves = (
        grouped(kernels, chosen, inputs, 2),
        unwritten((tokens, rows)),
        unwritten((tokens, rows), np.float16),
    )
    for which, (kind, weights) in enumerate(zip(kinds, packed, strict=True), 1):
        first, second = np.split(weights, 2, 1)
        fields = {"gates": first, "chosen": chosen, "input": inputs, "output": output, "expert_bytes": weights[0].size}
        routed(
            kernels,
            "routed_up",
            kind,
            (tokens, 4),
            second,
            fields | {"width": width, "tile_rows": 16, "used": 1, "which": which},
        )
        group_products(kernels, "grouped_up", kind, (first, second), grouping, halves, 1, which)
    gated, raised = (np.einsum("trw,tw->tr", each[chosen[:, 0]], inputs) for each in matrices)
    assert error(output, silu(gated) * raised) < BYTES_TOLERANCE
    assert error(16 * halves.astype(np.float32), silu(gated) * raised) < HALVES_TOLERANCE


def test_a_prompts_experts_are_summed_whether_many_tokens_choose_one_or_none(kernels):
    rng, (tokens, used, experts, width) = np.random.default_rng(1), (70, 2, 4, 256)
    (both, matrices), (downs, down) = drawn(DEFAULT, experts, 2 * width, width), drawn(DEFAULT, experts, 128, width)
    chosen = np.stack([np.full(tokens, 2), rng.choice([0, 3], tokens, p=[0.8, 0.2])], 1).astype(np.int32)
    inputs, shares = floats(rng, tokens, width), rng.random((tokens, used), np.float32)
    groups, picks, _ = grouping = grouped(kernels, chosen, inputs, experts)
    activations, each = (unwritten((tokens, used, rows), np.float16) for rows in (width, 128))
    group_products(kernels, "grouped_up", DEFAULT, np.split(both, 2, 1), grouping, activations, used)
    group_products(kernels, "grouped_down", DEFAULT, np.split(downs, 2, 1), (groups, picks, activations), each, used)
    output = unwritten((tokens, 128))
    fields = {"input": each, "shares": shares, "output": output, "width": 128, "used": used}
    kernels.launch("sum_experts", (tokens,), (256,), fields)
    gated, raised = np.split(np.einsum("terw,tw->ter", matrices[chosen], inputs), 2, -1)
    assert error(output, np.einsum("terw,tew,te->tr", down[chosen], silu(gated) * raised, shares)) < HALVES_TOLERANCE


def test_a_screen_gives_the_best_of_its_classes_best_tokens_with_its_logit(kernels):
    # Only the first block's classes are run. Two of them have a token more.
    rng, (classes, slots, width, rows) = np.random.default_rng(2), (8, 32, 768, 5)
    tokens = np.arange(slots)[:, None] * screen.CLASSES + np.arange(classes)
    tokens = tokens[tokens < 20 * screen.CLASSES + 2]
    own, head = drawn(DEFAULT, len(tokens), width)
    packed = np.zeros((tokens[-1] + 1, own.shape[1]), np.uint8)
    packed[tokens], inputs, output = own, floats(rng, rows, width), unwritten((2, rows))
    inputs[0] = head[-1]
    fields = {"weights.data": packed, "weights.row_bytes": packed.shape[1], "input": inputs, "output": output}
    fields |= {"codes": unwritten((classes, slots, width // 16), np.int32), "scales": unwritten((classes, slots))}
    fields |= {"width": width, "vocabulary": len(packed), "slots": slots, "rows": rows}
    kernels.launch("make_screen", (slots,), (256,), fields)
    kernels.launch("screen_classes", (1, 2), (256,), fields)
    candidates = screen.candidates(head, inputs, classes)
    logits = np.take_along_axis(inputs @ head.T, candidates, 1)
    assert (output[1] == tokens[candidates[np.arange(rows), logits.argmax(1)]]).all() and output[1, 0] == tokens[-1]
    assert error(output[0], logits.max(1)) < HALVES_TOLERANCE
