"""Tiny random models of other families than Qwen's, each with what sets it apart in the engine.

Like the shaped model they mostly count upward through a byte vocabulary, so drafts are often right, while the context
moves their logprobs. `python -m models.families FOLDER FAMILY` writes one.
"""

import argparse
from pathlib import Path

import numpy as np

from models.shaped import FIRST_WORD, Writer, add_vocabulary, dense, draft_projection

WIDTH, FFN, VOCABULARY, HEADS, HEAD_SIZE = 64, 128, 1024, 2, 32
WINDOW = 32
EMBEDDING = dense((VOCABULARY, WIDTH)) * WIDTH**0.5
# Never a byte or a special token, so a reply runs to its token limit.
NEXT_TOKEN = np.roll(EMBEDDING, 1, axis=0) * (np.arange(VOCABULARY) >= FIRST_WORD)[:, None]


def begin(path: Path, architecture: str, sizes: dict[str, int]) -> Writer:
    out = Writer(path, architecture, quantizes=False)
    common = {"context_length": 8192, "embedding_length": WIDTH, "feed_forward_length": FFN}
    for key, value in (common | {"attention.head_count": HEADS} | sizes).items():
        out.file.add_uint32(f"{architecture}.{key}", value)
    out.file.add_layer_norm_rms_eps(1e-6)
    add_vocabulary(out.file, VOCABULARY)
    return out


def add_tables(out: Writer, scale: float = 1.0) -> None:
    out.put("token_embd.weight", EMBEDDING * scale)
    out.put("output.weight", NEXT_TOKEN)
    out.put("output_norm.weight", np.full(WIDTH, 32 / WIDTH, np.float32))


def add_ffn(out: Writer, layer: str, width: int = WIDTH, gain: float = 0.5) -> None:
    out.matrix(layer + "ffn_gate.weight", (FFN, width))
    out.matrix(layer + "ffn_up.weight", (FFN, width))
    out.matrix(layer + "ffn_down.weight", (width, FFN), gain=gain)


def write_mamba(folder: Path) -> None:
    """No attention at all."""
    inner, state, rank = 2 * WIDTH, 16, 4
    sizes = {"ssm.conv_kernel": 4, "ssm.inner_size": inner, "ssm.state_size": state, "ssm.time_step_rank": rank}
    out = begin(folder / "model.gguf", "mamba", sizes | {"block_count": 2})
    add_tables(out)
    for layer in ("blk.0.", "blk.1."):
        out.ones(layer + "attn_norm.weight", WIDTH)
        out.matrix(layer + "ssm_in.weight", (2 * inner, WIDTH))
        out.matrix(layer + "ssm_conv1d.weight", (inner, 4))
        out.put(layer + "ssm_conv1d.bias", dense((inner,)))
        out.matrix(layer + "ssm_x.weight", (rank + 2 * state, inner))
        out.matrix(layer + "ssm_dt.weight", (inner, rank))
        out.put(layer + "ssm_dt.bias", dense((inner,)))
        out.put(layer + "ssm_a", np.full((inner, state), -0.1, np.float32))
        out.ones(layer + "ssm_d", inner)
        out.matrix(layer + "ssm_out.weight", (WIDTH, inner), gain=0.5)
    out.close()


def write_mimo(folder: Path) -> None:
    """Sliding windows, and an MTP head that takes the hidden states in place of embeddings."""
    sizes = {"block_count": 3, "nextn_predict_layers": 1, "expert_feed_forward_length": FFN}
    out = begin(folder / "model.gguf", "mimo2", sizes | {"attention.sliding_window": WINDOW})
    out.file.add_sliding_window_pattern([True, False, True])
    add_tables(out)
    for layer in ("blk.0.", "blk.1.", "blk.2."):
        out.ones(layer + "attn_norm.weight", WIDTH)
        out.matrix(layer + "attn_qkv.weight", (3 * WIDTH, WIDTH))
        out.matrix(layer + "attn_output.weight", (WIDTH, WIDTH))
        out.ones(layer + "ffn_norm.weight", WIDTH)
        add_ffn(out, layer)
    out.put("blk.2.nextn.eh_proj.weight", draft_projection(WIDTH, 24))
    out.ones("blk.2.nextn.enorm.weight", WIDTH)
    out.ones("blk.2.nextn.hnorm.weight", WIDTH)
    out.close()


def begin_gemma(path: Path, architecture: str, windows: list[bool], sizes: dict[str, int]) -> Writer:
    lengths = {f"attention.{part}_length{kind}": HEAD_SIZE for part in ("key", "value") for kind in ("", "_swa")}
    sizes = sizes | lengths | {"block_count": len(windows), "attention.sliding_window": WINDOW}
    out = begin(path, architecture, sizes | {"rope.dimension_count": HEAD_SIZE, "rope.dimension_count_swa": HEAD_SIZE})
    out.file.add_sliding_window_pattern(windows)
    out.ones("rope_freqs.weight", HEAD_SIZE // 2)
    return out


def add_gemma_layer(out: Writer, layer: str, width: int, gain: float) -> None:
    """All but its keys and values."""
    out.ones(layer + "attn_norm.weight", width)
    out.matrix(layer + "attn_q.weight", (HEADS * HEAD_SIZE, width))
    out.put(layer + "attn_q_norm.weight", np.full(HEAD_SIZE, HEAD_SIZE**-0.5, np.float32))
    out.matrix(layer + "attn_output.weight", (width, HEADS * HEAD_SIZE))
    out.ones(layer + "ffn_norm.weight", width)
    add_ffn(out, layer, width)
    for name in ("post_attention_norm", "post_ffw_norm"):
        out.put(f"{layer}{name}.weight", np.full(width, gain, np.float32))
    out.ones(layer + "layer_output_scale.weight", 1)


def write_gemma_text(path: Path) -> None:
    out = begin_gemma(path, "gemma4", [True, True, True, False], {"embedding_length_per_layer_input": 0})
    add_tables(out, WIDTH**-0.5)
    for index in range(4):
        layer = f"blk.{index}."
        add_gemma_layer(out, layer, WIDTH, 0.3)
        out.matrix(layer + "attn_k.weight", (HEADS * HEAD_SIZE, WIDTH))
        out.matrix(layer + "attn_v.weight", (HEADS * HEAD_SIZE, WIDTH))
        out.ones(layer + "attn_k_norm.weight", HEAD_SIZE)
    out.close()


def write_gemma_assistant(path: Path) -> None:
    """It sees half of a token's embedding, blurred by the hidden state and by what it finds in the model's cache."""
    width = WIDTH // 2
    out = begin_gemma(
        path,
        "gemma4-assistant",
        [True, False],
        {"embedding_length": width, "embedding_length_out": WIDTH, "nextn_predict_layers": 2},
    )
    out.put("token_embd.weight", NEXT_TOKEN[:, :width].astype(np.float32))
    out.ones("output_norm.weight", width)
    out.put("nextn.pre_projection.weight", np.hstack([np.eye(width, WIDTH, dtype=np.float32), dense((width, WIDTH))]))
    out.matrix("nextn.post_projection.weight", (WIDTH, width), gain=0.5)
    for layer in ("blk.0.", "blk.1."):
        add_gemma_layer(out, layer, width, 0.3)
    out.close()


def add_gemma_vision(out: Writer) -> None:
    out.file.add_bool("clip.has_vision_encoder", True)
    out.file.add_string("clip.vision.projector_type", "gemma4v")
    for key, value in {
        "embedding_length": WIDTH, "feed_forward_length": FFN, "block_count": 1, "projection_dim": WIDTH,
        "attention.head_count": HEADS, "image_size": 224, "patch_size": 16,
    }.items():  # fmt: skip
        out.file.add_uint32(f"clip.vision.{key}", value)
    out.file.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    out.file.add_array("clip.vision.image_mean", [0.0] * 3)
    out.file.add_array("clip.vision.image_std", [1.0] * 3)
    out.put("v.patch_embd.weight", dense((WIDTH, 768)).reshape(WIDTH, 3, 16, 16))
    out.put("v.position_embd.weight", dense((2, 4096, WIDTH)))
    for name in ("attn_q", "attn_k", "attn_v", "attn_out"):
        out.matrix(f"v.blk.0.{name}.weight", (WIDTH, WIDTH), gain=0.4)
    out.ones("v.blk.0.ln1.weight", WIDTH)
    out.ones("v.blk.0.ln2.weight", WIDTH)
    add_ffn(out, "v.blk.0.")
    out.matrix("mm.input_projection.weight", (WIDTH, WIDTH))


def write_gemma(folder: Path) -> None:
    """Gemma 4: sliding windows, pictures whose tokens attend to each other, and an assistant that drafts."""
    write_gemma_text(folder / "model.gguf")
    out = Writer(folder / "mmproj.gguf", "clip", quantizes=False)
    add_gemma_vision(out)
    out.close()
    write_gemma_assistant(folder / "assistant.gguf")


FAMILIES = {"mamba": write_mamba, "mimo": write_mimo, "gemma": write_gemma}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("family", choices=FAMILIES)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    FAMILIES[args.family](args.folder)
