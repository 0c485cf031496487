"""Tiny random models for one job each: a coder that fills gaps, and a causal and an encoder-only reranker."""

import sys
from pathlib import Path

import gguf
import numpy as np

from harness import upstream
from models.plain import LAYERS, WIDTH, add_sizes, write_bert
from models.scripted import CONTROL, add_pieces, raw
from models.shaped import Shape, Writer, dense, write_mmproj

FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
TEMPLATE = "<|im_start|>Query: {query}\nDocument: {document}<|im_end|>"


def write_qwen3(path: Path, reranks: bool) -> None:
    """A byte of text is one token."""
    out = Writer(path, "qwen3")
    add_sizes(out.file, 4096)
    out.file.add_layer_norm_rms_eps(1e-6)
    pieces = [*(bytes([byte]) for byte in range(256)), b"\n\n", *map(raw, CONTROL[:6] + FIM)]
    add_pieces(out.file, pieces, CONTROL + FIM)
    if reranks:
        out.file.add_chat_template([{"name": "rerank", "template": TEMPLATE}])
        out.file.add_classifier_output_labels(["yes", "no"])
        out.put("cls.output.weight", dense((2, WIDTH)))
    head = dense((len(pieces), WIDTH)) * 4
    # It writes ASCII, and never ends.
    head[128:] = 0
    out.put("token_embd.weight", dense((len(pieces), WIDTH)))
    out.put("output.weight", head)
    out.ones("output_norm.weight", WIDTH)
    norms = {"attn_norm": WIDTH, "ffn_norm": WIDTH, "attn_q_norm": WIDTH // 2, "attn_k_norm": WIDTH // 2}
    matrices = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (WIDTH, WIDTH))
    matrices |= {"ffn_gate": (2 * WIDTH, WIDTH), "ffn_up": (2 * WIDTH, WIDTH), "ffn_down": (WIDTH, 2 * WIDTH)}
    for layer in range(LAYERS):
        for name, size in norms.items():
            out.ones(f"blk.{layer}.{name}.weight", size)
        for name, shape in matrices.items():
            out.put(f"blk.{layer}.{name}.weight", dense(shape))
    out.close()


def write_cross_encoder(path: Path) -> None:
    """BERT with RoBERTa's classification head."""
    base = path.with_name("bert.gguf")
    write_bert(base, upstream.llama_cpp() / "models/ggml-vocab-bert-bge.gguf")
    reader, out = gguf.GGUFReader(base), Writer(path, "bert")
    for name, field in reader.fields.items():
        if name.startswith(("bert.", "tokenizer.")):
            out.file.add_key_value(name, field.contents(), *field.types)
    # As the converter sets them for the pattern `[CLS] query [SEP] document [SEP]`.
    out.file.add_add_eos_token(True)
    out.file.add_add_sep_token(False)
    for tensor in reader.tensors:
        out.put(tensor.name, tensor.data)
    for name, outputs in (("cls", WIDTH), ("cls.output", 1)):
        out.put(f"{name}.weight", dense((outputs, WIDTH)))
        out.put(f"{name}.bias", np.zeros(outputs, np.float32))
    out.close()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    write_qwen3(folder / "coder.gguf", reranks=False)
    write_qwen3(folder / "reranker.gguf", reranks=True)
    write_cross_encoder(folder / "cross-encoder.gguf")
    write_mmproj(folder / "mmproj.gguf", Shape(width=WIDTH, vision_layers=1, vision_width=256, vision_ffn=64))
