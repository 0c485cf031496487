"""Write a synthetic text model with the shapes and formats of Gemma 4 26B-A4B in Q4_K_M, for measuring speed.

Like the shaped Qwen it gives each word one successor, so it has an output head beside the embedding table, where
the real model reads that table twice. `python -m models.gemma FOLDER` writes 15 GB.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Q

from models.shaped import Writer, add_vocabulary, dense, quantized, tables

BRANCH_GAIN = 0.004


@dataclass
class Shape:
    layers: int = 30
    width: int = 2816
    vocab: int = 262144
    heads: int = 16
    ffn: int = 2112
    experts: int = 128
    expert_ffn: int = 704


SMALL = Shape(layers=6, width=256, vocab=4096, heads=8, ffn=64, experts=8, expert_ffn=32)


def add_layer(out: Writer, b: str, s: Shape, sliding: bool) -> None:
    d, (size, kv_heads) = s.width, (256, 8) if sliding else (512, 2)
    out.matrix(b + "attn_q.weight", (s.heads * size, d))
    out.matrix(b + "attn_k.weight", (kv_heads * size, d))
    # The other layers' keys are their values too.
    if sliding:
        out.matrix(b + "attn_v.weight", (kv_heads * size, d), Q.Q6_K)
    out.matrix(b + "attn_output.weight", (d, s.heads * size))
    out.put(b + "attn_q_norm.weight", np.full(size, size**-0.5, np.float32))
    out.ones(b + "attn_k_norm.weight", size)
    out.matrix(b + "ffn_gate.weight", (s.ffn, d))
    out.matrix(b + "ffn_up.weight", (s.ffn, d))
    out.put(b + "ffn_gate_inp.weight", dense((s.experts, d)) * d**0.5)
    out.matrix(b + "ffn_gate_up_exps.weight", (s.experts, 2 * s.expert_ffn, d))
    # Their rows are no multiple of a K-quant's block.
    out.matrix(b + "ffn_down.weight", (d, s.ffn), Q.Q5_0)
    out.matrix(b + "ffn_down_exps.weight", (s.experts, d, s.expert_ffn), Q.Q5_0)
    out.ones(b + "ffn_gate_inp.scale", d)
    out.ones(b + "ffn_down_exps.scale", s.experts)
    out.ones(b + "layer_output_scale.weight", 1)
    for name in ("attn_norm", "ffn_norm", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"):
        out.ones(f"{b}{name}.weight", d)
    for name in ("post_attention_norm", "post_ffw_norm"):
        out.put(f"{b}{name}.weight", np.full(d, BRANCH_GAIN, np.float32))


def write_model(path: Path, s: Shape) -> None:
    out, sliding = Writer(path, "gemma4", kind=Q.Q4_K), [layer % 6 != 5 for layer in range(s.layers)]
    for key, value in {
        "block_count": s.layers, "context_length": 262144, "embedding_length": s.width, "feed_forward_length": s.ffn,
        "embedding_length_per_layer_input": 0, "attention.head_count": s.heads, "attention.sliding_window": 1024,
        "attention.key_length": 512, "attention.value_length": 512, "rope.dimension_count": 512,
        "attention.key_length_swa": 256, "attention.value_length_swa": 256, "rope.dimension_count_swa": 256,
        "expert_count": s.experts, "expert_used_count": 8, "expert_feed_forward_length": s.expert_ffn,
    }.items():  # fmt: skip
        out.file.add_uint32(f"gemma4.{key}", value)
    out.file.add_head_count_kv([8 if slides else 2 for slides in sliding])
    out.file.add_sliding_window_pattern(sliding)
    out.file.add_layer_norm_rms_eps(1e-6)
    out.file.add_final_logit_softcapping(30)
    add_vocabulary(out.file, s.vocab)

    embedding, head = tables(quantized(Q.Q6_K, (s.vocab, s.width), unique=True), Q.Q6_K, shuffled=s != SMALL)
    out.put("token_embd.weight", embedding, Q.Q6_K)
    out.put("output.weight", head, Q.Q6_K)
    out.put("output_norm.weight", np.full(s.width, 32 / s.width**0.5, np.float32))
    out.ones("rope_freqs.weight", 256)
    for layer, slides in enumerate(sliding):
        add_layer(out, f"blk.{layer}.", s, slides)
    out.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--small", action="store_true", help="the same architecture, small enough for a CPU")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    write_model(args.folder / "model.gguf", SMALL if args.small else Shape())
