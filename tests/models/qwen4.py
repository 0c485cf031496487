"""Write a synthetic GGUF pair with the shapes of Qwen4-35B-A3B (architecture qwen4exp, with MTP), and its mmproj.

As in shaped.py, each word has one successor, and --draft-dims sets how often the MTP head is right. To reveal a wrong
cache, position or n-gram row, raise --residual-gain and compare logprobs.
"""

import argparse
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Q

from models import shaped
from models.shaped import Writer, dense

ARCH, TABLE = "qwen4exp", "per_layer_token_embd.weight"
STREAMS, POOL = 4, 4
NGRAM, NGRAM_LAYER = 3, 1
MULTIPLIERS = [23703573157769, 20109073645365, 8052911324071]
# <|im_end|> ends an n-gram, and a byte that no prompt has stands for an image's row.
END_TOKEN, IMAGE_TOKEN = 259, 1
MERGED = shaped.MERGED | {f"hc_{b}_down_inject": (f"hc_{b}_down", f"hc_{b}_inject") for b in ("attn", "ffn")}
F8_E4M3, F8_SCALE = 43, 1 / 64
# The gguf package may be older than this type.
gguf.GGML_QUANT_SIZES[F8_E4M3] = (1, 1)  # type: ignore[index]


@dataclass
class Shape(shaped.Shape):
    """The sizes that Qwen3.6 does not have. The others are the same."""

    rank: int = 256
    index_heads: int = 4
    index_size: int = 128
    # The most cells that a token attends to, besides those of an unfinished pool.
    budget: int = 2048
    ngram_heads: int = 16
    rows_per_head: int = 10_000_000

    @property
    def head_rows(self) -> list[int]:
        return [self.rows_per_head + 2 * head + 1 for head in range(self.ngram_heads)]


SMALL = Shape(**vars(shaped.SMALL), rank=32, budget=256, ngram_heads=8, rows_per_head=1000)
# With few heads many pools score zero, and other programs break such ties in ways of their own.
TINY = replace(Shape(**vars(shaped.TINY)), layers=8, rank=16, index_heads=12, index_size=64, budget=64)
TINY = replace(TINY, ngram_heads=4, rows_per_head=500)


def add_norm(out: Writer, name: str, size: int, mean: float = 1) -> None:
    out.put(name, mean * shaped.rng.uniform(0.7, 1.3, size).astype(np.float32))


def add_mix(out: Writer, b: str, s: Shape, is_last: bool = False) -> None:
    add_norm(out, b + "norm.weight", STREAMS * s.width, 64 / s.width if is_last else 1)
    # Two of the products are divided by the number of streams.
    out.matrix(b + "down.weight", (s.rank, STREAMS * s.width), gain=STREAMS)
    out.matrix(b + "up.weight", (STREAMS * s.width, s.rank))
    if not is_last:
        out.matrix(b + "inject.weight", (STREAMS, STREAMS * s.width), gain=STREAMS)


def add_indexer(out: Writer, b: str, s: Shape) -> None:
    for kind, heads in ("q", s.index_heads), ("k", 1):
        out.matrix(f"{b}indexer.{kind}_proj.weight", (heads * s.index_size, s.width))
        add_norm(out, f"{b}indexer.{kind}_norm.weight", s.index_size)


def add_ngrams(out: Writer, s: Shape, gain: float, hollow: bool) -> None:
    b, row = f"blk.{NGRAM_LAYER}.ple_", s.width // s.ngram_heads
    shape = (sum(s.head_rows), row)
    if hollow:
        out.put(TABLE, np.broadcast_to(np.uint8(0), gguf.quant_shape_to_byte_shape(shape, Q.IQ4_NL)), Q.IQ4_NL)
    elif s.quantized:
        out.matrix(TABLE, shape, Q.IQ4_NL, row**0.5)
    else:
        # Values that F8_E4M3 can hold, so that the table is the same in either type.
        out.put(TABLE, fp8_values()[shaped.rng.integers(88, 120, shape) + 128 * shaped.rng.integers(2, size=shape)])
    out.matrix(b + "key.weight", (STREAMS * s.width, s.width))
    out.matrix(b + "value.weight", (s.width, s.width), gain=gain)
    out.put(b + "conv1d.weight", dense((STREAMS * s.width, 4)) * gain)
    for name in ("key", "query", "conv"):
        add_norm(out, f"{b}norm_{name}.weight", STREAMS * s.width)


def fp8_values() -> np.ndarray:
    """What each byte stands for, with the table's scale. It is right for normal numbers."""
    byte = np.arange(256)
    return (np.where(byte < 128, 1, -1) * (1 + byte % 8 / 8) * 2.0 ** (byte // 8 % 16 - 7) * F8_SCALE).astype("f")


def in_fp8(out: Writer) -> None:
    values, table = fp8_values(), out.tensors[TABLE][0]
    order = values.argsort()
    out.put(TABLE, order[np.searchsorted(values[order], table)].astype(np.int8), F8_E4M3)  # type: ignore[arg-type]
    out.put("per_layer_token_embd.scale", np.array([F8_SCALE], np.float32))


def begin_model(path: Path, s: Shape, with_head: bool) -> Writer:
    out = shaped.begin_model(path, s, with_head, ARCH, context=1 << 20)
    for key, value in {
        "hyper_connection.count": STREAMS, "hyper_connection.low_rank": s.rank,
        "attention.indexer.head_count": s.index_heads, "attention.indexer.key_length": s.index_size,
        "attention.indexer.top_k": s.budget, "embedding_length_per_layer_input": s.width // s.ngram_heads,
        "ple.ngram_size": NGRAM, "ple.conv_kernel": 4, "ple.heads_per_ngram": s.ngram_heads // (NGRAM - 1),
        "ple.eos_token_id": END_TOKEN, "ple.image_token_id": IMAGE_TOKEN,
    }.items():  # fmt: skip
        out.file.add_uint32(f"{ARCH}.{key}", value)
    offsets = [0, *accumulate(s.head_rows)][:-1]
    for key, values in {
        "layer_multipliers": MULTIPLIERS,
        "head_vocab_sizes": s.head_rows,
        "head_offsets": offsets,
    }.items():
        out.file.add_key_value(f"{ARCH}.ple.{key}", values, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)
    out.file.add_array(f"{ARCH}.ple.layers", [NGRAM_LAYER])
    out.file.add_array(f"{ARCH}.attention.compress_ratios", [POOL * s.attends(i) for i in range(s.layers + with_head)])
    return out


def add_weights(out: Writer, s: Shape, draft_dims: int, gain: float) -> None:
    """Qwen3.6's, with a mix in place of each norm."""
    shaped.add_weights(out, s, draft_dims, gain)
    replaced = ("attn_norm.weight", "post_attention_norm.weight", "output_norm.weight", "shared_head_norm.weight")
    out.tensors = {name: tensor for name, tensor in out.tensors.items() if not name.endswith(replaced)}
    for i in range(s.layers + 1):
        add_mix(out, f"blk.{i}.hc_attn_", s)
        add_mix(out, f"blk.{i}.hc_ffn_", s)
        if s.attends(i):
            add_indexer(out, f"blk.{i}.", s)
    b = f"blk.{s.layers}.nextn."
    out.tensors[b + "eh_proj.weight"][0][:, s.width :] = dense((s.width, s.width)) * gain
    add_norm(out, b + "hnorm.weight", STREAMS * s.width)
    add_mix(out, b + "hc_head_", s, is_last=True)
    add_mix(out, "output_hc_", s, is_last=True)


def write_model(path: Path, s: Shape, args: argparse.Namespace) -> None:
    out = begin_model(path, s, with_head=not args.separate_head)
    add_weights(out, s, args.draft_dims, args.residual_gain)
    add_ngrams(out, s, args.residual_gain, args.hollow)
    shaped.merge(out, MERGED if args.merged else {}, s.layers)
    if args.fp8:
        in_fp8(out)
    if args.separate_table:
        table = Writer(path.with_name("table.gguf"), ARCH)
        table.tensors = {name: out.tensors.pop(name) for name in list(out.tensors) if name.startswith("per_layer")}
        table.close()
    if args.separate_head:
        shaped.write_head(out, begin_model(path.with_name("head.gguf"), s, with_head=True), s.layers)
    if args.table_part:
        out.file.split_max_tensors = len(out.tensors) - 1
        out.tensors[TABLE] = out.tensors.pop(TABLE)
    out.close(hollow=args.hollow)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--small", action="store_true", help="the sizes that the kernels have, but few and narrow layers"
    )
    parser.add_argument("--tiny", action="store_true", help="float weights, for comparing logprobs")
    parser.add_argument("--layers", type=int, help="other than the shape has, in a multiple of four")
    parser.add_argument("--large-encoder", action="store_true", help="the full-size vision encoder, whatever the model")
    parser.add_argument("--merged", action="store_true", help="the same weights, with pairs of tensors as one")
    parser.add_argument("--separate-head", action="store_true", help="the MTP head in head.gguf")
    parser.add_argument("--separate-table", action="store_true", help="the n-gram table in table.gguf, for --ple")
    parser.add_argument("--table-part", action="store_true", help="two parts, of which the second is the table")
    parser.add_argument("--budget", type=int, help="the cells that the indexer picks")
    parser.add_argument("--fp8", action="store_true", help="the tiny model's table in F8_E4M3")
    parser.add_argument("--hollow", action="store_true", help="a sparse file of zeros, for planning")
    parser.add_argument("--only", choices=["model", "mmproj"], help="so that two processes can share the work")
    parser.add_argument("--rows-per-head", type=int, help="of the n-gram table, which at full size takes 11.5 GB")
    parser.add_argument("--draft-dims", type=int, default=shaped.DRAFT_DIMS)
    parser.add_argument("--residual-gain", type=float, default=0.004)
    args = parser.parse_args()
    shape = TINY if args.tiny else SMALL if args.small else Shape()
    shape = replace(shape, layers=args.layers or shape.layers, rows_per_head=args.rows_per_head or shape.rows_per_head)
    shape = replace(shape, budget=args.budget or shape.budget)
    shape = replace(shape, shuffled=not (args.tiny or args.small or args.layers))
    args.folder.mkdir(parents=True, exist_ok=True)
    # First, so that it does not depend on the layout.
    if args.only != "model":
        shaped.write_mmproj(args.folder / "mmproj.gguf", Shape(width=shape.width) if args.large_encoder else shape)
    if args.only != "mmproj":
        write_model(args.folder / "model.gguf", shape, args)


if __name__ == "__main__":
    main()
