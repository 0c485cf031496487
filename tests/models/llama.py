"""A tiny Llama in the manner of `models.families`: attention alone, so that its cache can be cut anywhere."""

import sys
from pathlib import Path

import gguf
import numpy as np

from models.families import HEAD_SIZE, WIDTH, add_ffn, add_tables, begin


def write_llama(folder: Path, has_long_rope: bool) -> None:
    """With LongRoPE, as Phi-3 has it, a context of over 2,048 tokens rotates by other factors."""
    out = begin(folder / "model.gguf", "llama", {"block_count": 2})
    if has_long_rope:
        out.file.add_rope_scaling_type(gguf.RopeScalingType.LONGROPE)
        out.file.add_rope_scaling_orig_ctx_len(2048)
        for name, factor in ("short", 1), ("long", 4):
            out.put(f"rope_factors_{name}.weight", np.full(HEAD_SIZE // 2, factor, np.float32))
    add_tables(out)
    for layer in ("blk.0.", "blk.1."):
        out.ones(layer + "attn_norm.weight", WIDTH)
        for name in ("attn_q", "attn_k", "attn_v", "attn_output"):
            out.matrix(f"{layer}{name}.weight", (WIDTH, WIDTH))
        out.ones(layer + "ffn_norm.weight", WIDTH)
        add_ffn(out, layer)
    out.close()


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    write_llama(Path(sys.argv[1]), "--long-rope" in sys.argv)
