"""Qwen4's kernels, run on the CPU, against NumPy: the mix of the streams, the indexer and sparse attention."""

from math import ceil

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Q
from gguf import quants

from harness.cpu_kernels import CpuKernels, error, floats, sigmoid, unwritten

PAGE, POOL, HEAD, EPSILON = 64, 4, 256, 1e-6
RATIO = 1e7 ** (-2 / 64)
ROPE = {f"rope_sections[{i}]": pairs for i, pairs in enumerate((11, 11, 10, 0))}
ROPE |= {"rope_ratio": RATIO, "epsilon": EPSILON}
# YaRN by a factor of four, which spares the first six pairs, and the next seven in part.
MAGNITUDE, SLOWING = 1.14, np.interp(np.arange(32), (5, 13), (1, 1 / 4))
ROPE |= {f"rope_scaling[{i}]": value for i, value in enumerate((1 / 4, 1, 5, 1 / 8, MAGNITUDE))}


def normed(x, weights):
    return x / np.sqrt((x.astype(np.float64) ** 2).mean(-1, keepdims=True) + EPSILON) * weights


def roped(heads, positions):
    """[rows][heads][size] by [4][rows]."""
    angles = (positions[np.arange(32) % 3].T * RATIO ** np.arange(32) * SLOWING)[:, None]
    low, high, cosine, sine = MAGNITUDE * heads[..., :32], MAGNITUDE * heads[..., 32:64], np.cos(angles), np.sin(angles)
    return np.concatenate([low * cosine - high * sine, low * sine + high * cosine, heads[..., 64:]], -1)


@pytest.fixture(scope="module")
def small_kernels(tmp_path_factory):
    files = ["arguments.h", "prelude.cu", "products.cu", "streams.cu", "rope.cu", "indexer.cu"]
    return CpuKernels(tmp_path_factory.mktemp("kernels") / "small.so", files)


@pytest.mark.parametrize(("kind", "rank", "tokens", "injects"), [(Q.Q8_0, 256, 3, True), (Q.F16, 32, 6, False)])
def test_the_streams_are_mixed(small_kernels, kind, rank, tokens, injects):
    rng, width = np.random.default_rng(rank), 96
    streams, norm = floats(rng, tokens, 4, width) * rng.uniform(1, 9, (4, 1)).astype("f"), floats(rng, 4, width)
    output, shares = unwritten((tokens, width)), unwritten((tokens, 4))
    argument = {"streams": streams, "norm": norm, "output": output, "shares": shares, "epsilon": EPSILON}
    argument |= {"parts": unwritten((tokens, 4, rank + 8)), "width": width, "rank": rank, "tokens": tokens}
    shapes, weights = {"down": (rank, 4 * width), "up": (4 * width, rank), "inject": (4, 4 * width)}, {}
    for name in list(shapes)[: 2 + injects]:
        packed = quants.quantize(floats(rng, *shapes[name]) * 3 / shapes[name][1] ** 0.5, kind)
        argument |= {f"{name}.data": packed, f"{name}.row_bytes": packed.strides[0], f"{name}.type": kind}
        weights[name] = quants.dequantize(packed, kind)
    small_kernels.launch("mix_down", (1 + rank // 4 + injects, ceil(tokens / 4), 4), (32,), argument)
    small_kernels.launch("mix_up", (width // 8, ceil(tokens / 4)), (256,), argument)

    flat = normed(streams, norm).reshape(tokens, -1)
    low = flat @ weights["down"].T / 4
    assert error(output, (flat * sigmoid(low * sigmoid(low) @ weights["up"].T)).reshape(tokens, 4, -1).mean(1)) < 1e-5
    assert error(shares, 2 * sigmoid(flat @ weights["inject"].T / 4)) < 1e-5 if injects else np.isnan(shares).all()


def tables(rng, lengths, tokens, pages):
    """Each sequence's length, and then its pages."""
    table, free = unwritten((len(lengths), 1 + pages), np.int32), list(rng.permutation(pages))
    for row, length in zip(table, lengths, strict=True):
        count = ceil((length + tokens) / PAGE)
        row[: 1 + count] = [length, *(free.pop() for _ in range(count))]
    return table


# More pages than picks; many scores of zero; fewer pools than picks; several tiles.
@pytest.mark.parametrize(
    ("lengths", "tokens", "wanted", "tile"),
    [((1021, 3), 3, 5, 3), ((2200,), 1, 512, 1), ((0, 40), 2, 16, 2), ((70,), 19, 17, 16)],
)
def test_the_indexer_stores_finished_pools_and_picks_the_best(small_kernels, lengths, tokens, wanted, tile):
    rng, sequences, pages, snapshots = np.random.default_rng(tokens), len(lengths), 40, min(tokens, 3)
    rows, touched, table = sequences * tokens, (tokens + 6) // 4, tables(rng, lengths, tokens, pages)
    frames = np.concatenate([table[:, :1], table[:, 1:] + 100], 1)
    pooled, windows = unwritten((pages, 2, 16, 128), np.float16), floats(rng, 3 * sequences, 3, 128)
    for row, length in zip(table, lengths, strict=True):
        pooled[row[1 + np.arange(length // POOL) // 16], 1, np.arange(length // POOL) % 16] = floats(
            rng, length // POOL, 128
        )
    queries, keys, (query_norm, key_norm) = floats(rng, rows, 4, 128), floats(rng, rows, 128), floats(rng, 2, 128)
    positions, pool_positions = (rng.integers(900, size=(4, n), dtype=np.int32) for n in (rows, sequences * touched))
    starts, picks = 3 * np.arange(sequences, dtype=np.int32), unwritten((rows, 2 + wanted), np.int32)
    history = np.concatenate([windows[starts + 1], keys.reshape(sequences, tokens, -1)], 1)
    argument = ROPE | {
        "window.rows": windows, "window.stride": 3 * 128, "window.from": starts + 1, "window.snapshot_count": snapshots,
        "window.to": starts + np.arange(snapshots, dtype=np.int32)[:, None], "queries": queries, "keys": keys,
        "query_norm": query_norm, "key_norm": key_norm, "positions": positions, "pool_positions": pool_positions,
        "pages": table, "frames": frames, "pooled": pooled[0, 1], "prepared": unwritten(queries.shape, np.float16),
        "scores": unwritten((sequences, tile, pages, 16)), "maxima": unwritten((sequences, tile, pages)),
        "page_stride": pooled[0].size, "table_stride": 1 + pages, "sequences": sequences, "tokens": tokens,
        "pools": touched, "wanted": wanted, "reach": pages, "picks": picks,
    }  # fmt: skip
    small_kernels.launch("index_store", (ceil((touched + 4 * tokens) / 4), sequences), (128,), argument)
    for first in range(0, tokens, tile):
        argument |= {"first_token": first, "tile_tokens": min(tile, tokens - first)}
        small_kernels.launch("index_scores", (2, sequences), (128,), argument)
        small_kernels.launch("index_pick", (argument["tile_tokens"], sequences), (512,), argument)

    assert error(argument["prepared"], roped(normed(queries, query_norm), positions)) < 1e-3
    assert np.isnan(pooled[:, 0]).all()
    for sequence, length in enumerate(lengths):
        for back in range(snapshots):
            assert (windows[starts[sequence] + back] == history[sequence, tokens - back :][:3]).all()
        pools = np.arange(ceil((length + tokens) / POOL))
        stored = pooled[table[sequence, 1 + pools // 16], 1, pools % 16].astype(np.float64)
        for index, pool in enumerate(range(length // POOL, (length + tokens) // POOL)):
            mean = history[sequence, 3 + POOL * pool - length :][:POOL].mean(0)[None, None]
            assert (
                error(stored[pool], roped(normed(mean, key_norm), pool_positions[:, [sequence * touched + index]]))
                < 1e-3
            )
        for token, cells in enumerate(range(length + 1, length + tokens + 1)):
            row = sequence * tokens + token
            scores = np.maximum(stored[: cells // POOL] @ argument["prepared"][row].T, 0).sum(1)
            best = np.array(
                [*np.sort(np.argsort(-scores, stable=True)[:wanted]), *[cells // POOL] * (cells % POOL > 0)]
            )
            assert picks[row, 0] == POOL * min(cells // POOL, wanted) + cells % POOL - 1
            assert (picks[row, 1:][: len(best)] == frames[sequence, 1 + best // 16] * 16 + best % 16).all()


@pytest.mark.parametrize(("pages", "levels"), [(3000, 1 << 20), (9000, 40), (17000, 1 << 20), (700, 1)])
def test_the_best_pools_of_a_long_conversation_are_picked_and_of_equal_ones_the_first(small_kernels, pages, levels):
    scores, picks = (
        np.random.default_rng(pages).integers(levels, size=(pages, 16)) / np.float32(7),
        unwritten(514, np.int32),
    )
    scores, frames = scores.astype(np.float32), np.array([pages * PAGE - 1, *range(pages)], np.int32)
    argument = {"frames": frames, "scores": scores, "maxima": scores.max(1), "picks": picks, "reach": pages}
    small_kernels.launch("index_pick", (1,), (512,), argument | {"tokens": 1, "tile_tokens": 1, "wanted": 512})
    assert (picks[1:513] == np.sort(np.argsort(-scores.ravel(), stable=True)[:512])).all()


@pytest.fixture(scope="module", params=[Q.Q4_0, Q.F16], ids=lambda kind: kind.name)
def attention(request, tmp_path_factory):
    files = [
        "rope.cu",
        *(f"paged_{it}.cu" for it in ("cells", "sparse", "share", "formats", "store", "decode", "merge")),
    ]
    library, kind = tmp_path_factory.mktemp("kernels") / "sparse.so", request.param
    return CpuKernels(library, files, KEY_TYPE=int(kind), VALUE_TYPE=int(kind), GROUP=6), kind


def rotated(heads, kind, size):
    signs = (-1.0) ** np.bitwise_count(np.arange(size)[:, None] & np.arange(size))
    return heads if kind == Q.F16 else (heads.reshape(-1, size) @ signs / size**0.5).reshape(heads.shape)


@pytest.mark.parametrize(("splits", "is_staged"), [(1, True), (3, False)])
def test_each_token_attends_to_its_own_cells_on_the_card_and_beside_it(attention, splits, is_staged):
    (kernels, kind), rng = attention, np.random.default_rng(splits)
    near, pages, lengths, tokens, rows, heads = 3, 7, (5, 62), 2, 4, 12
    cells = quants.quantize(floats(rng, pages, 2, PAGE, 4 * HEAD), kind).view(np.uint8)
    pool, far, table = cells[:near].copy(), cells[near:].copy(), tables(rng, lengths, tokens, near)
    picks, counts = unwritten((rows, 42), np.int32), [163, 1, 160, 66]
    for row, count in zip(picks, counts, strict=True):
        row[: 1 + ceil(count / POOL)] = [count - 1, *rng.permutation(16 * pages)[: ceil(count / POOL)]]
    queries, (query_norm, key_norm) = floats(rng, rows, heads, 2, HEAD), floats(rng, 2, HEAD)
    positions, output = rng.integers(900, size=(4, rows), dtype=np.int32), unwritten((rows, heads, HEAD))
    sizes = {
        "near_pages": near,
        "cell_bytes": cells.shape[-1],
        "far_cells": far[0, 1],
        "far_page_bytes": far.strides[0],
    }
    storing = ROPE | sizes | {
        "queries": queries, "keys": floats(rng, rows, 2, HEAD), "values": floats(rng, rows, 2, HEAD), "table": table,
        "query_norm": query_norm, "key_norm": key_norm, "positions": positions, "cells": pool[0, 1], "output": output,
        "parts": unwritten((rows * splits, heads, HEAD), np.float16), "masses": unwritten((rows * splits, heads)),
        "page_bytes": pool.strides[0], "table_stride": 1 + near, "sequences": 2, "tokens": tokens, "kv_heads": 2,
        "block_queries": 8, "splits": rows * splits, "rope_dimensions": 64, "scale": 1 / 16,
    }  # fmt: skip
    reading = storing | {"table": picks, "table_stride": 42, "sequences": rows, "tokens": 1}
    if is_staged:
        staged, taken = np.full_like(far[:, 1], 255), np.zeros(16 * len(far), np.uint32)
        staging = {"table": picks, "table_stride": 42, "rows": rows, "staged": staged, "taken": taken}
        kernels.launch("paged_stage", (ceil(picks.size / 128),), (128,), sizes | staging)
        assert 0 < taken.sum() < len(taken)
        reading |= {"far_cells": staged, "far_page_bytes": staged.strides[0]}
    kernels.launch("paged_store", (rows, 4), (128,), storing)
    kernels.launch("paged_decode_1", (2, rows * splits), (128,), reading)
    kernels.launch("paged_merge", (rows * heads // 4,), (8, 1, 16), reading)

    assert (pool != cells[:near]).any(-1).sum() == rows
    stored = quants.dequantize(np.concatenate([pool, far])[:, 1].copy(), kind).reshape(-1, POOL, 2, 2, HEAD)
    prepared = rotated(roped(normed(queries[:, :, 0], query_norm), positions), kind, 256).reshape(rows, 2, -1, HEAD)
    for row, count in enumerate(counts):
        keys, values = (
            stored[picks[row, 1:][: ceil(count / POOL)]].reshape(-1, 2, 2, HEAD)[:count].transpose(1, 2, 0, 3)
        )
        weights = np.exp(prepared[row] @ keys.transpose(0, 2, 1) / 16)
        mixed = rotated(weights @ values / weights.sum(-1, keepdims=True), kind, 64).reshape(heads, HEAD)
        assert error(output[row], mixed * sigmoid(queries[row, :, 1])) < (0.002 if kind == Q.F16 else 0.02)
