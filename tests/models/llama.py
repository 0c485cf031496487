"""A tiny Llama in the manner of `models.families`: attention alone, so that its cache can be cut anywhere."""

import sys
from pathlib import Path

from models.families import WIDTH, add_ffn, add_tables, begin


def write_llama(folder: Path) -> None:
    out = begin(folder / "model.gguf", "llama", {"block_count": 2})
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
    write_llama(Path(sys.argv[1]))
