"""Tiny random models in the commonest architectures, Llama and BERT, with a real tokenizer's vocabulary."""

from pathlib import Path

import gguf
import numpy as np

from models.shaped import Writer, dense

WIDTH, LAYERS = 64, 2
# Llama's vocabulary begins with three control tokens and the 256 bytes, and lists single characters from here on.
FIRST_WORD, FIRST_CHARACTER = 259, 29871


def add_sizes(file: gguf.GGUFWriter, context: int) -> None:
    file.add_block_count(LAYERS)
    file.add_context_length(context)
    file.add_embedding_length(WIDTH)
    file.add_feed_forward_length(2 * WIDTH)
    file.add_head_count(2)


def write_llama(path: Path, vocabulary: Path, pooling: gguf.PoolingType | None = None) -> None:
    """A causal model with 512 tokens of Llama's vocabulary. It writes whole characters and never ends a reply."""
    out = Writer(path, "llama")
    add_sizes(out.file, 2048)
    out.file.add_layer_norm_rms_eps(1e-5)
    if pooling is not None:
        out.file.add_pooling_type(pooling)
    kept = [*range(412), *range(FIRST_CHARACTER, FIRST_CHARACTER + 100)]
    fields = gguf.GGUFReader(vocabulary).fields
    tokens, scores, kinds = (fields[f"tokenizer.ggml.{name}"] for name in ("tokens", "scores", "token_type"))
    out.file.add_tokenizer_model("llama")
    out.file.add_token_list([tokens.contents(token) for token in kept])
    out.file.add_token_scores([scores.contents(token) for token in kept])
    out.file.add_token_types([kinds.contents(token) for token in kept])

    head = dense((len(kept), WIDTH)) * 4
    head[:FIRST_WORD] = 0
    out.put("token_embd.weight", dense((len(kept), WIDTH)) * 4)
    out.put("output.weight", head)
    out.ones("output_norm.weight", WIDTH)
    matrices = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (WIDTH, WIDTH))
    matrices |= {"ffn_gate": (2 * WIDTH, WIDTH), "ffn_up": (2 * WIDTH, WIDTH), "ffn_down": (WIDTH, 2 * WIDTH)}
    for layer in range(LAYERS):
        out.ones(f"blk.{layer}.attn_norm.weight", WIDTH)
        out.ones(f"blk.{layer}.ffn_norm.weight", WIDTH)
        for name, shape in matrices.items():
            out.put(f"blk.{layer}.{name}.weight", dense(shape))
    out.close()


def write_bert(path: Path, vocabulary: Path) -> None:
    """An encoder-only model that pools its first token, as the BGE models do."""
    out = Writer(path, "bert")
    add_sizes(out.file, 512)
    out.file.add_layer_norm_eps(1e-12)
    out.file.add_causal_attention(False)
    out.file.add_pooling_type(gguf.PoolingType.CLS)
    fields = gguf.GGUFReader(vocabulary).fields
    for name, field in fields.items():
        if name.startswith("tokenizer.ggml."):
            element = field.types[1] if len(field.types) > 1 else None
            out.file.add_key_value(name, field.contents(), field.types[0], element)

    def norm(name: str) -> None:
        out.ones(f"{name}.weight", WIDTH)
        out.put(f"{name}.bias", np.zeros(WIDTH, np.float32))

    out.put("token_embd.weight", dense((len(fields["tokenizer.ggml.tokens"].data), WIDTH)))
    out.put("token_types.weight", dense((2, WIDTH)))
    out.put("position_embd.weight", dense((512, WIDTH)))
    norm("token_embd_norm")
    matrices = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (WIDTH, WIDTH))
    matrices |= {"ffn_up": (2 * WIDTH, WIDTH), "ffn_down": (WIDTH, 2 * WIDTH)}
    for layer in range(LAYERS):
        norm(f"blk.{layer}.attn_output_norm")
        norm(f"blk.{layer}.layer_output_norm")
        for name, shape in matrices.items():
            out.put(f"blk.{layer}.{name}.weight", dense(shape))
            out.put(f"blk.{layer}.{name}.bias", np.zeros(shape[0], np.float32))
    out.close()
