"""The tiny Qwen4 in transformers' own classes, with the MTP head that they leave out."""

import re
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor, nn
from transformers import Qwen4ExpConfig, Qwen4ExpForConditionalGeneration
from transformers.masking_utils import create_compression_mask
from transformers.models.qwen4_exp import modeling_qwen4_exp as classes

from miniature.model import MERGE, PATCH, ROPE
from models.qwen4 import END_TOKEN, IMAGE_TOKEN, MULTIPLIERS, NGRAM, NGRAM_LAYER, POOL, STREAMS, TABLE
from models.qwen4 import TINY as S

VISION_START, VISION_END = 260, 261
TEXT = {
    "vocab_size": S.vocab, "hidden_size": S.width, "num_hidden_layers": S.layers, "head_dim": S.head_size,
    "num_attention_heads": S.heads, "num_key_value_heads": S.kv_heads, "max_position_embeddings": 1 << 20,
    "rope_parameters": ROPE | {"partial_rotary_factor": 64 / S.head_size}, "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": S.state_heads // S.heads_in_state_group, "linear_num_value_heads": S.state_heads,
    "linear_key_head_dim": S.state_size, "linear_value_head_dim": S.state_size, "output_gate_type": "sigmoid",
    "num_experts": S.experts, "num_experts_per_tok": S.experts_used, "moe_intermediate_size": S.expert_ffn,
    "shared_expert_intermediate_size": S.expert_ffn, "hc_count": STREAMS, "hc_lowrank": S.rank,
    "indexer_n_heads": S.index_heads, "indexer_kv_heads": 1, "indexer_head_dim": S.index_size,
    "indexer_budget": S.budget, "indexer_compress_ratio": POOL, "ple_layer_ids": [NGRAM_LAYER + 1], "ngram_size": NGRAM,
    "heads_per_ngram": S.ngram_heads // (NGRAM - 1), "ngram_vocab_size_base": S.rows_per_head,
    "eos_token_id": END_TOKEN,
}  # fmt: skip
VISION = {
    "depth": S.vision_layers, "hidden_size": S.vision_width, "num_heads": S.vision_heads, "patch_size": PATCH,
    "intermediate_size": S.vision_ffn, "out_hidden_size": S.width, "spatial_merge_size": MERGE,
    "num_position_embeddings": 2304,
}  # fmt: skip
# From transformers' names to the file's, where the gguf package's map does not serve.
RENAMED = {
    r"language_model\.|model\.(?=visual)": "", r"mtp\.layer": f"model.layers.{S.layers}", r"dt_bias": "dt_proj.bias",
    r"mtp\.exit\.": f"blk.{S.layers}.nextn.hc_head_", r"mtp": f"blk.{S.layers}.nextn",
    r"model\.hyper_connection_mixer\.": "output_hc_", r"hc_norm": "norm", r"input_mix_weight_|block_|_weight": "",
    r"model\.layers\.(\d+)\.attn_hyper_connection\.": r"blk.\1.hc_attn_",
    r"model\.layers\.(\d+)\.mlp_hyper_connection\.": r"blk.\1.hc_ffn_",
    r".*ngram_embedding\.weight": TABLE, r"model\.layers\.(\d+)\.ple\.(\w+?)(_proj)?\.": r"blk.\1.ple_\2.",
    r"model\.layers\.(\d+)\.self_attn\.indexer\.": r"blk.\1.indexer.", r"([qk])_layernorm": r"\1_norm",
    r"experts\.down_proj": "experts.down_proj.weight", r"visual\.merger\.norm": "v.post_ln",
    r"visual\.merger\.linear_fc1": "mm.0", r"visual\.merger\.linear_fc2": "mm.2",
}  # fmt: skip


class Head(nn.Module):
    """A row is a cell's input embedding and position, with the residual streams of the cell before it."""

    def __init__(self, language: Any) -> None:
        super().__init__()
        self.config, width = language.config, S.width
        self.rotary = language.rotary_emb.forward
        self.enorm, self.hnorm = classes.Qwen4ExpTextRMSNorm(width), classes.Qwen4ExpTextRMSNorm(STREAMS * width, width)
        self.eh_proj = nn.Linear(2 * width, width, bias=False)
        self.layer = classes.Qwen4ExpTextDecoderLayer(self.config, self.config.layer_types.index("indexed_attention"))
        self.exit = classes.Qwen4ExpTextGatedResidual(self.config, use_combine=False)

    def forward(self, embeddings: Tensor, before: Tensor, positions: Tensor) -> Tensor:
        streams = self.hnorm(before).unflatten(-1, (STREAMS, -1))
        joined = self.eh_proj(torch.cat([self.enorm(embeddings)[:, :, None].expand_as(streams), streams], -1))
        mask = create_compression_mask(config=self.config, inputs_embeds=embeddings, attention_mask=None, cache=None)
        return self.layer(joined.flatten(-2), self.rotary(embeddings, positions), mask)


def build() -> Any:
    tokens = {"image_token_id": IMAGE_TOKEN, "video_token_id": 2, "vision_start_token_id": VISION_START}
    config = Qwen4ExpConfig(text_config=TEXT, vision_config=VISION, vision_end_token_id=VISION_END, **tokens)
    model = Qwen4ExpForConditionalGeneration(config)
    model.mtp = Head(model.model.language_model)
    # A checkpoint has these beside its weights, and a GGUF file in its header.
    table, rows = model.model.language_model.layers[NGRAM_LAYER].ple.ple_embedding, torch.tensor(S.head_rows)
    table.layer_multipliers, table.ngram_heads_vocab_sizes = torch.tensor(MULTIPLIERS), rows
    table.ngram_heads_offsets = rows.cumsum(0) - rows
    table.ngram_embedding = nn.Embedding(sum(S.head_rows), S.width // S.ngram_heads)
    return model.eval().requires_grad_(False)


def restore(folder: Path) -> Any:
    """The delta net has one key head, so its value heads have the same order in both."""
    files = [gguf.GGUFReader(folder / name) for name in ("model.gguf", "mmproj.gguf")]
    stored = {t.name: torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for file in files for t in file.tensors}
    text = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN35MOE, S.layers + 1)
    vision = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, S.vision_layers)

    def take(name: str) -> Tensor:
        for pattern, replacement in RENAMED.items():
            name = re.sub(pattern, replacement, name)
        return stored.pop(
            name
            if name in stored
            else (vision if "visual" in name else text).get_name(name, (".weight", ".bias")) or name
        )

    model = build()
    for name, weights in model.named_parameters():
        if name.endswith("gate_up_proj"):
            values = torch.cat(
                [take(name.replace("gate_up_proj", f"{half}_proj.weight")) for half in ("gate", "up")], 1
            )
        elif "index_qk" in name:
            values = torch.cat([take(name.replace("index_qk", half)) for half in "qk"])
        elif name.endswith("patch_embed.proj.weight"):
            values = torch.stack([take("v.patch_embd.weight"), take("v.patch_embd.weight.1")], 2)
        else:
            values = take(name)
        if name.endswith("A_log"):
            values = (-values).log()
        elif "norm" in name and "linear_attn" not in name and "visual" not in name:
            values = values - 1
        weights.copy_(values.reshape(weights.shape))
    assert not stored, f"unused tensors: {list(stored)}"
    return model
