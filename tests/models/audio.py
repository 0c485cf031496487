"""Tiny random mmprojs with audio encoders, for the families' models and the tiny one, which are equally wide.

`python -m models.audio FOLDER` writes them all.
"""

import argparse
from pathlib import Path

import numpy as np

from models.families import FFN, HEAD_SIZE, HEADS, WIDTH, add_gemma_vision
from models.shaped import Writer, dense

MEL_BINS = 128


def add_sizes(out: Writer, kind: str, layers: int) -> None:
    out.file.add_bool("clip.has_audio_encoder", True)
    out.file.add_string("clip.audio.projector_type", kind)
    for key, value in {
        "embedding_length": WIDTH, "feed_forward_length": FFN, "block_count": layers, "projection_dim": WIDTH,
        "attention.head_count": HEADS, "num_mel_bins": MEL_BINS,
    }.items():  # fmt: skip
        out.file.add_uint32(f"clip.audio.{key}", value)
    out.file.add_float32("clip.audio.attention.layer_norm_epsilon", 1e-6)


def add_layer(out: Writer, layer: str) -> None:
    for name in ("attn_q", "attn_k", "attn_v", "attn_out"):
        out.matrix(f"{layer}{name}.weight", (WIDTH, WIDTH), gain=0.4)
    out.ones(layer + "ln1.weight", WIDTH)
    out.ones(layer + "ln2.weight", WIDTH)
    out.matrix(layer + "ffn_up.weight", (FFN, WIDTH))
    out.matrix(layer + "ffn_down.weight", (WIDTH, FFN), gain=0.5)


def add_conformer(out: Writer) -> None:
    """Gemma 4's, beside its vision encoder: 25 tokens a second, in pieces of up to 30 s."""
    add_gemma_vision(out)
    add_sizes(out, "gemma4a", 2)
    channels = 4
    for index, inputs in enumerate((1, channels)):
        out.put(f"a.conv1d.{index}.weight", dense((channels, inputs * 9)).reshape(channels, inputs, 3, 3))
        out.ones(f"a.conv1d.{index}.norm.weight", channels)
    out.matrix("a.input_projection.weight", (WIDTH, MEL_BINS // 4 * channels))
    for layer in ("a.blk.0.", "a.blk.1."):
        add_layer(out, layer)
        for norm in ("ffn_norm", "ffn_norm_1", "conv_norm", "norm_conv"):
            out.ones(f"{layer}{norm}.weight", WIDTH)
        out.put(layer + "per_dim_scale.weight", 1 + dense((HEAD_SIZE,)))
        out.matrix(layer + "attn_k_rel.weight", (WIDTH, WIDTH))
        out.matrix(layer + "conv_pw1.weight", (2 * WIDTH, WIDTH))
        out.matrix(layer + "conv_dw.weight", (WIDTH, 5))
        out.matrix(layer + "conv_pw2.weight", (WIDTH, WIDTH), gain=0.5)
        out.matrix(layer + "ffn_up_1.weight", (FFN, WIDTH))
        out.matrix(layer + "ffn_down_1.weight", (WIDTH, FFN), gain=0.5)
    out.matrix("mm.a.input_projection.weight", (WIDTH, WIDTH))


def add_whisper(out: Writer) -> None:
    """Qwen2-Audio's: 750 tokens for each 30 s that a sound begins."""
    add_sizes(out, "qwen2a", 1)
    for index, inputs in ((1, MEL_BINS), (2, WIDTH)):
        out.put(f"a.conv1d.{index}.weight", dense((WIDTH, inputs * 3), np.float16).reshape(WIDTH, inputs, 3))
        out.put(f"a.conv1d.{index}.bias", np.zeros((WIDTH, 1), np.float32))
    out.matrix("a.position_embd.weight", (1500, WIDTH))
    add_layer(out, "a.blk.0.")
    out.ones("a.post_ln.weight", WIDTH)
    out.matrix("mm.a.fc.weight", (WIDTH, WIDTH))
    for name in ("a.blk.0.ln1", "a.blk.0.ln2", "a.blk.0.attn_q", "a.blk.0.attn_v", "a.post_ln", "mm.a.fc"):
        out.put(name + ".bias", dense((WIDTH,)))


def add_frames(out: Writer) -> None:
    """That of Gemma 4's unified models: a token for each 640 samples, in one piece however long the sound is."""
    add_sizes(out, "gemma4ua", 0)
    out.matrix("mm.a.input_projection.weight", (WIDTH, 640))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for name, add in {"conformer": add_conformer, "whisper": add_whisper, "frames": add_frames}.items():
        writer = Writer(folder / f"{name}.gguf", "clip", quantizes=False)
        add(writer)
        writer.close()
