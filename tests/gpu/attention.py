"""Checks the paged attention kernels alone against NumPy, and with `--time` times one layer of them. Needs CuPy.

    python3 tests/gpu/attention.py [--time]

The launches mirror those of shared/kernels/src/paged_plan.rs.
"""

import argparse
import ctypes
import math
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

import cupy as cp
import numpy as np

Array = Any
SOURCES = Path(__file__).parents[2] / "shared/kernels/cuda"
PAGED = ("cells", "dense", "share", "formats", "store", "decode", "prefill", "merge")
FILES = ("instructions", "rope", *(f"paged_{name}" for name in PAGED))
HEAD, PAGE = 256, 64
TYPES = {"f16": 1, "q4_0": 2, "q8_0": 8}
HEAD_BYTES = {"f16": 512, "q4_0": 144, "q8_0": 272}
ROPE_DIMENSIONS, SECTIONS, EPSILON = 64, (11, 11, 10, 0), 1e-6
ROPE_RATIO = float(np.float32(1e7 ** (-2 / ROPE_DIMENSIONS)))
MOST_DECODED, MOST_PART_BYTES = 160, 64 << 20
POINTERS = "queries keys values query_norm key_norm positions table cells output parts masses"
INTEGERS = (
    "near_pages cell_bytes table_stride sequences tokens kv_heads block_queries splits split_cells rope_dimensions"
)


class Argument(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in (*POINTERS.split(), "far_cells", "page_bytes", "far_page_bytes")),
        *((name, ctypes.c_int32) for name in INTEGERS.split()),
        ("rope_sections", ctypes.c_int32 * 4),
        ("rope_ratio", ctypes.c_float),
        ("rope_scaling", ctypes.c_float * 5),
        *((name, ctypes.c_float) for name in ("epsilon", "scale")),
    )


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("sizes", ctypes.c_uint * 7),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


@dataclass(frozen=True)
class Model:
    keys: str
    values: str
    heads: int = 16
    kv_heads: int = 2
    defines: tuple[str, ...] = ()

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def cell_bytes(self) -> int:
        return self.kv_heads * (HEAD_BYTES[self.keys] + HEAD_BYTES[self.values])


@dataclass(frozen=True)
class Plan:
    kernel: str
    threads: int
    shared_bytes: int
    block_queries: int
    splits: int
    split_cells: int
    merge_teams: int


@cache
def compiled(model: Model) -> Any:
    defines = f"KEY_TYPE={TYPES[model.keys]}", f"VALUE_TYPE={TYPES[model.values]}", f"GROUP={model.group}"
    options = "-std=c++17", *(f"-D{define}" for define in defines + model.defines)
    module = cp.RawModule(code="".join((SOURCES / f"{name}.cu").read_text() for name in FILES), options=options)
    module.compile()
    return module


def planned(model: Model, sequences: int, tokens: int) -> Plan:
    card, queries = cp.cuda.Device().attributes, tokens * model.group
    processors, operand = card["MultiProcessorCount"], HEAD_BYTES["f16" if model.keys == "f16" else "q8_0"] | 16
    most = max(sequences, MOST_PART_BYTES // (tokens * model.heads * (2 * HEAD + 4)))
    least = min(most, 4 * sequences - 3)
    if queries <= MOST_DECODED:
        runs = math.ceil(queries / 32)
        octets, cell = math.ceil(queries / runs / 8), (HEAD_BYTES[model.keys] | 16) + (HEAD_BYTES[model.values] | 16)
        shared_bytes = 64 * cell + 8 * octets * (operand + 144)
        wave = processors * min(2, card["MaxSharedMemoryPerMultiprocessor"] // (shared_bytes + 1024))
        splits = min(most, max(least, wave // (runs * model.kv_heads)))
        launched = f"paged_decode_{octets}", 128, shared_bytes, 8 * octets, splits, 64
    else:
        runs = math.ceil(queries / 128)
        blocks, choices = runs * model.kv_heads, range(least, min(most, least + processors) + 1)
        times = {splits: math.ceil(blocks * splits / processors) / splits for splits in choices}
        splits = next(splits for splits in choices if times[splits] <= 1.05 * min(times.values()))
        split_cells = 32 if blocks * splits <= processors else 32 * blocks
        shared_bytes = 64 * (operand + 528 + 36 + 272)
        launched = "paged_prefill", 256, shared_bytes, math.ceil(queries / runs / 16) * 16, splits, split_cells
    return Plan(*launched, merge_teams=16 if splits > 56 * sequences else 4 if splits > 7 * sequences else 1)


def launch(kernel: Any, grid: tuple[int, ...], block: tuple[int, ...], shared: int, argument: Argument) -> None:
    """As the server does: from Hopper on, it may start while the kernel before it runs."""
    if shared:
        kernel.max_dynamic_shared_size_bytes = shared
    overlap = (ctypes.c_int64 * 9)(6, 1)  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    sizes, stream = (ctypes.c_uint * 7)(*grid, *block, shared), cp.cuda.get_current_stream().ptr
    config = LaunchConfig(sizes, stream, ctypes.addressof(overlap), int(cp.cuda.Device().compute_capability) >= 90)
    arguments = (ctypes.c_void_p * 1)(ctypes.addressof(argument))
    driver = ctypes.CDLL("libcuda.so.1")
    if status := driver.cuLaunchKernelEx(ctypes.byref(config), ctypes.c_void_p(kernel.kernel.ptr), arguments, None):
        raise RuntimeError(f"{kernel.name} did not launch: CUDA error {status}")


def rotated(heads: Array, kind: str, size: int) -> Array:
    if kind == "f16":
        return heads
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return (heads.reshape(-1, size) @ (matrix / math.sqrt(size))).reshape(heads.shape)


def quantized(heads: Array, kind: str) -> Array:
    """[cells][heads][HEAD] as each cell's bytes."""
    if kind == "f16":
        return heads.astype(np.float16).reshape(len(heads), -1).view(np.uint8)
    blocks = heads.astype(np.float32).reshape(-1, 32)
    extreme = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1)[:, None], axis=1)
    if kind == "q8_0":
        scales = np.abs(extreme) / 127
        levels = np.rint(blocks / scales).astype(np.int8).view(np.uint8)
    else:
        scales = extreme / -8
        nibbles = np.minimum(15, blocks / scales + 8.5).astype(np.uint8)
        levels = nibbles[:, :16] | nibbles[:, 16:] << 4
    return np.concatenate([scales.astype(np.float16).view(np.uint8), levels], axis=1).reshape(len(heads), -1)


def widened(cells: Array, kind: str) -> Array:
    if kind == "f16":
        return cells.copy().view(np.float16).astype(np.float32).reshape(len(cells), -1, HEAD)
    blocks = cells.reshape(-1, HEAD_BYTES[kind] // 8)
    scales, levels = blocks[:, :2].copy().view(np.float16).astype(np.float32), blocks[:, 2:].view(np.int8)
    if kind == "q4_0":
        levels = np.concatenate([levels & 15, levels >> 4 & 15], axis=1) - 8
    return (levels * scales).reshape(len(cells), -1, HEAD)


def normal(random: np.random.Generator, *shape: int) -> Array:
    """Normal numbers, of which a few channels are outliers."""
    numbers = random.standard_normal(shape, np.float32)
    numbers[..., 5::61] *= 8
    return numbers


def random_cells(random: np.random.Generator, model: Model, count: int) -> Array:
    """Each of their heads is drawn from a stock, since quantizing them all would take long."""
    sides = []
    for kind, size in (model.keys, 256), (model.values, 64):
        stock = quantized(rotated(normal(random, 4096, 1, HEAD) / 1.5, kind, size), kind)
        sides.append(stock[random.integers(len(stock), size=count * model.kv_heads)].reshape(count, -1))
    return np.concatenate(sides, axis=1)


class Pass:
    """Some tokens for each of several sequences, whose pages lie scattered in a pool of `pages`."""

    def __init__(self, model: Model, lengths: tuple[int, ...], tokens: int, pages: int, sharpness: float = 3):
        self.model, self.lengths, self.tokens = model, lengths, tokens
        self.plan, self.random = planned(model, len(lengths), tokens), np.random.default_rng(tokens)
        random, rows = self.random, len(lengths) * tokens
        counts, free = [math.ceil((length + tokens) / PAGE) for length in lengths], random.permutation(pages)
        # An entry that is not in use names no page.
        self.table = np.full((len(lengths), max(counts) + 2), 1 << 30, np.int32)
        for sequence, (length, count) in enumerate(zip(lengths, counts, strict=True)):
            self.table[sequence, : 1 + count], free = [length, *free[:count]], free[count:]
        self.queries = normal(random, rows, model.heads, 2, HEAD)
        self.keys, self.values = normal(random, 2, rows, model.kv_heads, HEAD)
        self.query_norm = random.uniform(0.5 * sharpness, 1.5 * sharpness, HEAD).astype(np.float32)
        self.key_norm = random.uniform(0.5, 1.5, HEAD).astype(np.float32)
        self.positions = random.integers(500, size=(4, rows), dtype=np.int32)
        self.upload()

    def upload(self) -> None:
        parts = self.tokens * self.model.heads * self.plan.splits
        self.device = {name: cp.asarray(getattr(self, name)) for name in POINTERS.split() if hasattr(self, name)} | {
            "output": cp.asarray(np.full((len(self.queries), self.model.heads, HEAD), np.nan, np.float32)),
            "parts": cp.asarray(np.full((parts, HEAD), np.nan, np.float16)),
            "masses": cp.asarray(np.full(parts, np.nan, np.float32)),
        }

    def places(self, sequence: int, start: int, end: int) -> tuple[Array, int, Array]:
        """Where these cells of layer 1 lie in the pool."""
        cells = np.arange(start, end)
        return self.table[sequence, 1 + cells // PAGE], 1, cells % PAGE

    def run(self, pool: Array, layer: int = 1, store_only: bool = False) -> None:
        model, plan, sequences = self.model, self.plan, len(self.lengths)
        argument = Argument(
            **{name: array.data.ptr for name, array in self.device.items()},
            cells=pool.data.ptr + layer * pool.strides[1],
            page_bytes=pool.strides[0],
            cell_bytes=model.cell_bytes,
            table_stride=self.table.shape[1],
            sequences=sequences,
            tokens=self.tokens,
            kv_heads=model.kv_heads,
            block_queries=plan.block_queries,
            splits=plan.splits,
            split_cells=plan.split_cells,
            rope_dimensions=ROPE_DIMENSIONS,
            rope_sections=SECTIONS,
            rope_ratio=ROPE_RATIO,
            rope_scaling=(1, 0, 0, 1, 1),
            epsilon=EPSILON,
            scale=1 / 16,
        )
        if store_only:
            argument.queries = argument.query_norm = argument.output = 0
        kernel, rows = compiled(model).get_function, sequences * self.tokens
        jobs = 2 * model.kv_heads + (0 if store_only else model.heads)
        launch(kernel("paged_store"), (rows, math.ceil(jobs / 4), 1), (128, 1, 1), 0, argument)
        if store_only:
            return
        grid = (math.ceil(self.tokens * model.group / plan.block_queries) * model.kv_heads, plan.splits, 1)
        launch(kernel(plan.kernel), grid, (plan.threads, 1, 1), plan.shared_bytes, argument)
        grid = (math.ceil(rows * model.heads * plan.merge_teams / 4), 1, 1)
        launch(kernel("paged_merge"), grid, (8, plan.merge_teams, 16 // plan.merge_teams), 0, argument)

    def outcome(self, pool: Array, store_only: bool = False) -> tuple[Array, Array]:
        """The pool and the output after a run."""
        pool = cp.asarray(pool)
        self.run(pool, store_only=store_only)
        return pool.get(), self.device["output"].get().reshape(len(self.lengths), self.tokens, -1, HEAD)

    def prepared(self, heads: Array, weights: Array) -> Array:
        """Normed, roped and rotated."""
        heads = heads.astype(np.float64)
        heads = heads / np.sqrt((heads**2).mean(axis=-1, keepdims=True) + EPSILON) * weights
        pairs = ROPE_DIMENSIONS // 2
        axes = [pair % 3 if pair < 3 * SECTIONS[pair % 3] else 3 for pair in range(pairs)]
        angles = (self.positions[axes].T * ROPE_RATIO ** np.arange(pairs))[:, None]
        low, high, cosine, sine = heads[..., :pairs], heads[..., pairs : 2 * pairs], np.cos(angles), np.sin(angles)
        roped = np.concatenate([low * cosine - high * sine, low * sine + high * cosine, heads[..., 2 * pairs :]], -1)
        return rotated(roped, self.model.keys, 256)

    def cached(self, pool: Array, sequence: int, start: int) -> tuple[Array, Array]:
        cells = pool[self.places(sequence, start, self.lengths[sequence] + self.tokens)]
        border = self.model.kv_heads * HEAD_BYTES[self.model.keys]
        return widened(cells[:, :border], self.model.keys), widened(cells[:, border:], self.model.values)

    def misstored(self, pool: Array) -> float:
        """The share of stored numbers that are not ggml's. Those on the edge between two levels may go either way."""
        stored = [self.cached(pool, sequence, length) for sequence, length in enumerate(self.lengths)]
        exact = self.prepared(self.keys, self.key_norm), rotated(self.values, self.model.values, 64)
        shares = []
        for side, kind in enumerate((self.model.keys, self.model.values)):
            got, wanted = np.concatenate([pair[side] for pair in stored]), widened(quantized(exact[side], kind), kind)
            shares.append(1 - float(np.isclose(got, wanted, rtol=2e-3, atol=5e-4).mean()))
        return max(shares)

    def errors(self, pool: Array, output: Array) -> tuple[float, float]:
        """The relative error of the worst sequence, and of the worst head of any token."""
        model, tokens = self.model, np.unique(np.linspace(0, self.tokens - 1, 33).astype(int))
        queries = self.prepared(self.queries[:, :, 0], self.query_norm)
        if model.keys != "f16":
            step = np.abs(queries).max(axis=-1, keepdims=True) / 127
            queries = np.rint(queries / step) * step
        misses, sizes = np.empty((2, len(self.lengths), model.kv_heads, len(tokens), model.group))
        for sequence, length in enumerate(self.lengths):
            (keys, values), rows = self.cached(pool, sequence, 0), sequence * self.tokens + tokens
            unseen = np.repeat(np.arange(len(keys)) > (length + tokens)[:, None], model.group, axis=0)
            for kv_head in range(model.kv_heads):
                heads = slice(kv_head * model.group, (kv_head + 1) * model.group)
                scores = (queries[rows, heads] / 16).astype(np.float32).reshape(-1, HEAD) @ keys[:, kv_head].T
                scores[unseen] = -np.inf
                weights = np.exp(scores - scores.max(axis=1, keepdims=True))
                mixed = weights @ values[:, kv_head] / weights.sum(axis=1, keepdims=True)
                gates = 1 / (1 + np.exp(-self.queries[rows, heads, 1]))
                wanted = rotated(mixed, model.values, 64).reshape(gates.shape) * gates
                misses[sequence, kv_head] = ((output[sequence, tokens, heads] - wanted) ** 2).sum(axis=-1)
                sizes[sequence, kv_head] = (wanted**2).sum(axis=-1)
        by_sequence = misses.sum(axis=(1, 2, 3)) / sizes.sum(axis=(1, 2, 3))
        return math.sqrt(by_sequence.max()), math.sqrt((misses / sizes).max())

    def micros(self, pool: Array) -> float:
        """The median time of a layer, in a graph of several."""
        layers, times = pool.shape[1] if self.tokens < 100 else 2, []
        cp.cuda.Device().synchronize()
        with cp.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            for layer in range(layers):
                self.run(pool, layer)
            graph = stream.end_capture()
            for _ in range(15 if self.tokens < 100 else 5):
                start = stream.record()
                graph.launch()
                end = stream.record()
                end.synchronize()
                times.append(float(cp.cuda.get_elapsed_time(start, end)) * 1e3 / layers)
        return median(times)


def faults(model: Model, lengths: tuple[int, ...], tokens: int, sharpness: float) -> Iterator[str]:
    pages = sum(math.ceil((length + tokens) / PAGE) for length in lengths) + 1
    case = Pass(model, lengths, tokens, pages, sharpness)
    # In every type, these bytes are NaN.
    before = np.full((pages, 2, PAGE, model.cell_bytes), 0xFF, np.uint8)
    for sequence, length in enumerate(lengths):
        if length:
            before[case.places(sequence, 0, length)] = random_cells(case.random, model, length)
    after, output = case.outcome(before)
    (error, worst), misstored = case.errors(after, output), case.misstored(after)
    print(f"{model}, {tokens} after {lengths[:4]}: error {error:.1e}, at worst {worst:.1e}", flush=True)
    # At a sharpness of 8, scores pass 50. A query's level that rounds the other way then costs its head a few percent.
    if not (error < 5e-3 and worst < 5e-2 and np.isfinite(output).all()):
        yield "the result is wrong"
    if not misstored < 5e-3:
        yield "the cells are wrong"
    if not np.array_equal(case.outcome(before, store_only=True)[0], after):
        yield "storing alone writes other cells"
    if (before != after).any(axis=-1).sum() != len(lengths) * tokens:
        yield "cells of other tokens were written"
    if not np.array_equal(case.outcome(before)[1], output):
        yield "a second run gives another result"
    case.keys[tokens - 1 :: tokens] = case.values[tokens - 1 :: tokens] = np.nan
    case.upload()
    if not np.allclose(case.outcome(before)[1][:, :-1], output[:, :-1], rtol=1e-2, atol=1e-2):
        yield "a later token's NaN reached an earlier one"


def cases() -> Iterator[tuple[Model, tuple[int, ...], int, float]]:
    usual = Model("q4_0", "q4_0")
    yield usual, (240_000,), 4, 0.1
    yield usual, (60_000,), 500, 3
    yield usual, (0,), 4096, 3
    yield usual, tuple(range(0, 4000, 100)), 4, 3
    for tokens in (1, 2, 3, 4, 5, 8, 9, 17, 21, 65):
        yield usual, (0, 63, 128 - tokens, 30_001), tokens, 3
    # HALF_SUMS is a GeForce card's way to sum, whichever this card is.
    for model in (
        Model("q4_0", "q4_0", 8, 1, ("HALF_SUMS=1",)),
        Model("q8_0", "q8_0", 24, 4, ("HALF_SUMS=1",)),
        Model("f16", "f16", 8, 1),
        Model("q8_0", "q4_0", 32, 2),
        Model("f16", "q8_0", 3, 3),
        Model("q4_0", "f16", 14, 2),
    ):
        for tokens, sharpness in ((1, 3), (2, 3), (4, 8), (7, 1), (17, 8), (61, 8), (333, 3)):
            yield model, (0, 700, 20_003), tokens, sharpness


def full_pool(model: Model) -> Array:
    """Ten layers of 262,144 cells."""
    pool = cp.empty((4096, 10, PAGE, model.cell_bytes), cp.uint8)
    cells = cp.asarray(random_cells(np.random.default_rng(1), model, 16 * 10 * PAGE))
    for part in pool.reshape(-1, *cells.shape):
        cp.copyto(part, cells)
    return pool


def print_times() -> None:
    shapes = [(tokens, length) for tokens in (1, 4, 8, 17) for length in (400, 32_000, 128_000, 240_000)]
    shapes += [(500, 128_000), (2048, 0), (2048, 8192), (2048, 128_000)]
    for model in (Model("q4_0", "q4_0"), Model("q8_0", "q8_0"), Model("f16", "f16"), Model("q4_0", "q4_0", 24, 4)):
        pool = full_pool(model)
        for tokens, length in shapes:
            micros = Pass(model, (length,), tokens, len(pool)).micros(pool)
            operations = tokens * (length + tokens / 2) * model.heads * 4 * HEAD
            rates = f"{length * model.cell_bytes / micros / 1e6:.2f} TB/s, {operations / micros / 1e6:.0f} TFLOP/s"
            print(f"{model}, {tokens:4} after {length:6}: {micros:8.1f} us, {rates}", flush=True)


def all_faults() -> list[str]:
    with ThreadPoolExecutor(12) as threads:
        list(threads.map(compiled, {case[0] for case in cases()}))
        found = threads.map(lambda case: [f"{case}: {fault}" for fault in faults(*case)], cases())
        return [fault for some in found for fault in some]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time", action="store_true")
    timed = parser.parse_args().time
    if found := all_faults():
        sys.exit("\n".join(found))
    if timed:
        print_times()


if __name__ == "__main__":
    main()
