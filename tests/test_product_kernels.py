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

FILES = ["arguments.h", "prelude.cu", "products.cu", "rounding.cu", "routing.cu", "shortlist.cu"]
FILES += ["formats.cu", "routed.cu", "matmul.cu", "tiled.cu", "look_up.cu", "screen.cu"]
EXPERTS, SLOTS = 37, 4
# A server compiles a module for each format and width. Here one library has them all.
TEMPLATES = {
    "routed_up_8": ("Routed", "first_half<{}, Q8_0, 8>"),
    "routed_down_2": ("Routed", "second_half<{}, Q4_K, 2>"),
    "matmul_1": ("Matmul", "multiply_tiles<{}, 1>"),
    "tiled": ("Tiled", "multiply_tile<{}>"),
    "look_up": ("LookUp", "look_up_row<{}>"),
}
OTHER_WIDTHS = {f"routed_up_{it}": ("Routed", f"first_half<{{}}, Q8_0, {it}>") for it in (1, 5, 9)}
OTHER_WIDTHS |= {f"routed_down_{it}": ("Routed", f"second_half<{{}}, Q4_K, {it}>") for it in (1, 3)}
# Rounding the inputs to 8 bits gives about 0.005 in each product, and rounding both sides to halves 0.0004.
BYTES_TOLERANCE, HALVES_TOLERANCE = 0.015, 0.002
DEFAULT = Q.Q6_K


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    more = "".join(
        f"KERNEL() {kernel}_{kind.name}(const {struct} a) {{ {body.format(kind.name)}(a); }}\n"
        for kind in KERNEL_FORMATS
        for kernel, (struct, body) in (TEMPLATES | (OTHER_WIDTHS if kind == DEFAULT else {})).items()
    )
    macros = {"FORMAT": DEFAULT.name, "SHARED_FORMAT": "Q8_0", "BLOCKS": 8, "SLOTS": SLOTS}
    return CpuKernels(tmp_path_factory.mktemp("kernels") / "products.so", FILES, more, **macros)


def named(kernel, kind):
    return kernel if kind == DEFAULT and not kernel.startswith("routed") else f"{kernel}_{kind.name}"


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


def normed(x, weights, epsilon):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + epsilon) * weights


def byte_rows(name, *shape):
    """The fields of arguments.h's `ByteRows`."""
    return {f"{name}.levels": np.full(shape, 99, np.int8), f"{name}.scales": unwritten((*shape[:-1], shape[-1] // 32))}


def renamed(rows, name):
    return dict(zip((f"{name}.levels", f"{name}.scales"), rows.values(), strict=True))


def values_of(rows):
    levels, scales = rows.values()
    return levels * scales.repeat(32, -1).astype(np.float64)


def in_bytes(kernels, inputs):
    (tokens, width), rows = inputs.shape, byte_rows("bytes", *inputs.shape)
    kernels.launch("round_input", (ceil(width / 2048), tokens), (256,), {"input": inputs, "width": width} | rows)
    assert max(map(error, values_of(rows), inputs)) < BYTES_TOLERANCE / 2
    return renamed(rows, "input")


def as_rounded(kind):
    """The tolerance with inputs in bytes. Offsets are multiplied with their sums from before the rounding."""
    return BYTES_TOLERANCE if kind in (Q.Q4_K, Q.Q5_K) else 5e-4


def routes_of(rng, tokens, used):
    """As `route` writes them, then the experts that they choose, and each slot's share."""
    routes = floats(rng, tokens, EXPERTS + 2).astype(np.float16).astype(np.float32)
    routes[:, -1] = rng.uniform(0.5, 2, tokens)
    chosen, logits = np.argsort(-routes[:, :EXPERTS], kind="stable")[:, :used], routes[:, :-1] * routes[:, -1:]
    weights = np.exp(np.take_along_axis(logits, chosen, 1))
    return routes, chosen, np.hstack([weights / weights.sum(1, keepdims=True), sigmoid(logits[:, -1:])])


def of_slots(stack, shared, chosen, slots):
    """Each token's matrices."""
    return np.array([[*stack[experts], shared][:slots] for experts in chosen])


@pytest.mark.parametrize(("width", "has_norm"), [(512, True), (2304, True), (2048, False)])
def test_a_few_tokens_are_routed_and_rounded_in_one_launch(kernels, width, has_norm):
    rng, tokens = np.random.default_rng(width), 6
    inputs, norm, weigher = floats(rng, tokens, width) * 3, floats(rng, width), floats(rng, width)
    router, rows = floats(rng, EXPERTS, width).astype(np.float16), byte_rows("rounding.bytes", tokens, width)
    routes = unwritten((tokens, EXPERTS + 2))
    fields = {"router.data": router, "router.row_bytes": 2 * width, "router.type": Q.F16, "weigher.data": weigher}
    fields |= {
        "rounding.input": inputs,
        "rounding.width": width,
        "routes": routes,
        "experts": EXPERTS,
        "tokens": tokens,
    }
    fields |= rows | ({"rounding.norm": norm, "rounding.epsilon": 0.1} if has_norm else {})
    kernels.launch("route", (EXPERTS // 4 + 1 + 4 * ceil(width / 2048), 2), (256,), fields)
    x = normed(inputs, norm, 0.1) if has_norm else inputs
    assert error(routes[:, :-1] * routes[:, -1:], x @ np.vstack([router, weigher]).T) < 1e-5
    assert error(values_of(rows), x) < BYTES_TOLERANCE


@pytest.mark.parametrize(
    ("kind", "blocks", "slots", "matrices"),
    [(kind, 8, 3, 2) for kind in KERNEL_FORMATS] + [(DEFAULT, *it) for it in ((1, 3, 2), (5, 2, 1), (9, 3, 1))],
)
def test_the_first_half_of_a_few_tokens_experts_gives_their_gate_and_up_rows(kernels, kind, blocks, slots, matrices):
    rng, (tokens, used, rows, width) = np.random.default_rng(blocks), (2, 2, 24, 256 * blocks)
    (stacks, stack), (shareds, shared) = drawn(kind, EXPERTS, 2, rows, width), drawn(Q.Q8_0, 2, rows, width)
    (routes, chosen, _), inputs = routes_of(rng, tokens, used), floats(rng, tokens, width)
    inputs[0, 32:64] = 0
    rounded_inputs, raised = in_bytes(kernels, inputs), unwritten((tokens, slots, 2, rows))
    fields = {f"{name}[{i}]": it[i] for name, it in (("weights", stacks[0]), ("shared", shareds)) for i in (0, 1)}
    fields |= {"expert_bytes": stacks[0].size, "routes": routes, "raised": raised, "rows": rows, "part_rows": 16}
    fields |= (
        {"matrices": matrices, "tokens": tokens, "experts": EXPERTS, "used": used, "slots": slots}
        | rounded_inputs
        | codebook(kind)
    )
    kernels.launch(named(f"routed_up_{blocks}", kind), (ceil(tokens * slots * matrices / 4) + 1,), (256,), fields)
    expected = np.einsum("tsmrw,tw->tsmr", of_slots(stack, shared, chosen, slots), values_of(rounded_inputs))
    assert error(raised[:, :, :matrices], expected[:, :, :matrices]) < 1e-5 and np.isnan(raised[:, :, matrices:]).all()


@pytest.mark.parametrize(
    ("kind", "blocks", "slots"), [(kind, 2, 4) for kind in KERNEL_FORMATS] + [(DEFAULT, 1, 4), (DEFAULT, 3, 3)]
)
def test_the_second_half_sums_them_by_their_shares(kernels, kind, blocks, slots):
    rng, (tokens, used, rows, inner) = np.random.default_rng(blocks), (2, 3, 56, 256 * blocks)
    (stacks, stack), (shareds, shared) = drawn(kind, EXPERTS, rows, inner), drawn(Q.Q4_K, rows, inner)
    (routes, chosen, shares), raised = routes_of(rng, tokens, used), floats(rng, tokens, slots, 2, inner)
    addend, output = floats(rng, tokens, rows) / 8, unwritten((tokens, rows))
    fields = {"weights[0]": stacks, "shared[0]": shareds, "expert_bytes": stacks[0].size, "routes": routes}
    fields |= {"raised": raised, "addend": addend, "output": output, "rows": rows, "part_rows": 40}
    fields |= {"tokens": tokens, "experts": EXPERTS, "used": used, "slots": slots} | codebook(kind)
    kernels.launch(named(f"routed_down_{blocks}", kind), (tokens, 2), (32 * slots,), fields)
    matrices, activations = of_slots(stack, shared, chosen, slots), silu(raised[:, :, 0]) * raised[:, :, 1]
    expected = np.einsum("tsrw,tsw,ts->tr", matrices, activations, shares[:, :slots]) + addend
    assert error(output, expected) < BYTES_TOLERANCE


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
    kept = unwritten((tokens, width))
    halves = rounded(kernels, inputs, {"norm": norm, "floats": kept, "epsilon": 0.1})
    assert error(kept, normed(inputs, norm, 0.1)) < 1e-5
    assert error(multiplied(kernels, DEFAULT, [packed], halves, tokens)[0], kept @ matrix.T) < HALVES_TOLERANCE

    by_head = normed(inputs.reshape(tokens, -1, 128), norm[:128], 0.1).reshape(tokens, width)
    for is_sigmoid, activation in enumerate((silu, sigmoid)):
        fields = {"head_norm": norm, "gate": gate, "is_sigmoid": is_sigmoid, "floats": kept, "epsilon": 0.1}
        rounded(kernels, inputs, fields)
        assert error(kept, by_head * activation(gate)) < 1e-5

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
    # Only a logit's first 15 bits count.
    logits = (floats(np.random.default_rng(experts), 6, experts) * 3).astype(np.float16).astype(np.float32)
    logits[1], logits[2], logits[3] = 1.5, logits[2].round(1) - 200, logits[3].round() + 0.5
    logits[5] = np.full(experts, -1, np.int32).view(np.float32)
    chosen, shares = unwritten((6, used), np.int32), unwritten((6, used))
    fields = {"logits": logits, "chosen": chosen, "shares": shares, "experts": experts, "used": used, "tokens": 6}
    kernels.launch("choose_experts", (2,), (128,), fields)
    assert (chosen == np.argsort(-logits, kind="stable")[:, :used]).all()
    weights = np.exp(np.take_along_axis(logits[:5], chosen[:5], 1).astype(np.float64))
    assert error(shares[:5], weights / weights.sum(1, keepdims=True)) < 1e-5


def tiled(kernels, kind, grid, matrices, fields):
    width = gguf.quant_shape_from_byte_shape(matrices[0].shape, kind)[-1]
    for name, values in ("weights", matrices), ("rows", [matrix.shape[-2] for matrix in matrices]):
        fields |= {f"{name}[{index}]": value for index, value in enumerate(values)}
    kernels.launch(named("tiled", kind), grid, (256,), {"width": width, "picks_per_input": 1} | fields | codebook(kind))


@pytest.mark.parametrize(
    ("kind", "rows", "tokens", "tile_tokens"),
    [(kind, (48,), 18, 128) for kind in KERNEL_FORMATS]
    + [(Q.Q4_K, (144,), 131, 128), (DEFAULT, (16, 144, 32), 70, 64), (Q.Q5_K, (32,), 85, 128)],
)
def test_matrices_are_multiplied_with_a_prompt_exactly_as_it_was_rounded(kernels, kind, rows, tokens, tile_tokens):
    rng, width = np.random.default_rng(tokens), 768
    inputs, addends = floats(rng, tokens, width), floats(rng, 2, tokens * sum(rows)) / 4
    inputs[-1] *= 1e5
    inputs[0] += 2
    (packed, matrices), rounded_inputs = (
        zip(*(drawn(kind, each, width) for each in rows), strict=True),
        in_bytes(kernels, inputs),
    )
    output, grid = unwritten(tokens * sum(rows)), (ceil(tokens / tile_tokens), sum(ceil(it / 128) for it in rows))
    fields = {"output": output, "tokens": tokens, "tile_tokens": tile_tokens}
    tiled(kernels, kind, grid, packed, fields | rounded_inputs | {"addends[0]": addends[0], "addends[1]": addends[1]})
    for part, matrix in zip(
        np.split(output - addends.sum(0), tokens * np.cumsum(rows[:-1], dtype=int)), matrices, strict=True
    ):
        assert max(map(error, part.reshape(tokens, -1), values_of(rounded_inputs) @ matrix.T)) < as_rounded(kind)


def test_a_prompts_experts_are_summed_whether_many_tokens_choose_one_or_none(kernels):
    rng, (tokens, used, experts, width) = np.random.default_rng(1), (134, 2, 4, 256)
    (both, matrices), (downs, down) = drawn(DEFAULT, experts, 2 * width, width), drawn(DEFAULT, experts, 128, width)
    chosen = np.stack([np.full(tokens, 2), rng.choice([0, 3], tokens, p=[0.8, 0.2])], 1).astype(np.int32)
    inputs, shares, count = floats(rng, tokens, width), rng.random((tokens, used), np.float32), 6
    lists = {"groups": unwritten((count, 3), np.int32), "picks": unwritten(chosen.size, np.int32)}
    kernels.launch(
        "group_picks", (1,), (1024,), lists | {"chosen": chosen, "pick_count": chosen.size, "group_count": count}
    )
    raised, each = unwritten((2, chosen.size, width), np.float16), unwritten((chosen.size, 128), np.float16)

    fields = lists | {"tokens": chosen.size, "expert_bytes": both[0].size, "picks_per_input": used, "output": raised}
    tiled(kernels, DEFAULT, (4, count), np.split(both, 2, 1), fields | in_bytes(kernels, inputs))
    activations, chunks = byte_rows("output", chosen.size, width), chosen.size * width // 8
    kernels.launch("gate_picks", (ceil(chunks / 256),), (256,), {"input": raised, "chunks": chunks} | activations)
    fields = lists | {"tokens": chosen.size, "expert_bytes": downs[0].size, "output": each}
    tiled(kernels, DEFAULT, (1, count), [downs], fields | renamed(activations, "input"))
    output = unwritten((tokens, 128))
    fields = {"input": each, "shares": shares, "output": output, "width": 128, "used": used}
    kernels.launch("sum_experts", (tokens,), (256,), fields)
    gates, ups = np.split(np.einsum("terw,tw->ter", matrices[chosen], inputs), 2, -1)
    assert error(output, np.einsum("terw,tew,te->tr", down[chosen], silu(gates) * ups, shares)) < BYTES_TOLERANCE


@pytest.mark.parametrize("kind", KERNEL_FORMATS)
def test_tokens_are_looked_up_in_each_format(kernels, kind):
    (packed, table), tokens, output = drawn(kind, 9, 768), np.array([8, 0, 3], np.int32), unwritten((3, 768))
    fields = {"table.data": packed, "table.row_bytes": packed.shape[1], "tokens": tokens, "output": output}
    kernels.launch(named("look_up", kind), (3,), (768 // 64,), fields | {"width": 768} | codebook(kind))
    assert error(output, table[tokens]) < 1e-6


@pytest.mark.parametrize("count", [5, 3000])
def test_the_likeliest_token_is_found_and_is_one_even_among_nans(kernels, count):
    logits, names = floats(np.random.default_rng(count), 4, count), np.arange(4.0 * count, dtype=np.float32)
    logits[1], logits[2], logits[3] = logits[1] - 50, -np.inf, np.full(count, -1, np.int32).view(np.float32)
    for fields, first in ({}, 0), ({"names": names}, count * np.arange(4)):
        output = unwritten(4, np.int32)
        kernels.launch("likeliest", (4,), (1024,), fields | {"logits": logits, "output": output, "count": count})
        assert (output == first + logits.argmax(1)).all()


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
