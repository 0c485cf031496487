"""Write videos.json: what transformers' processor and model make of videos, with the weights in the GGUF files."""

import json
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Qwen2VLImageProcessor, Qwen3VLProcessor, Qwen3VLVideoProcessor
from transformers.video_utils import VideoMetadata

from miniature import films
from miniature.model import PREPROCESSOR, TOKEN_PIXELS
from miniature.restore import restore

TOP, LENGTH, MARGIN = 5, 6, 0.5
QUESTION = "Describe it."
# The size in the video_preprocessor_config.json of Qwen3-VL and later, in tokens.
BUDGET = 12_288
ANSWERED: dict[str, dict[str, Any]] = {
    "whole tokens": {"size": (128, 96), "frames": 4, "rate": "2"},
    "two frames swapped": {"size": (128, 96), "frames": 4, "rate": "2", "swapped": True},
    "stretched, and too short for its rate": {"size": (200, 150), "frames": 45, "rate": "30000/1001"},
    "an odd number of frames": {"size": (333, 117), "frames": 90, "rate": "25"},
    "shrunk to a budget": {"size": (320, 180), "frames": 60, "rate": "24", "video_fps": 4, "video_max_tokens": 160},
    "several clips": {"size": (320, 256), "frames": 50, "rate": "2"},
}
# These are too large to run, and give only the prompt's length.
COUNTED: dict[str, dict[str, Any]] = {
    "a pair's cap": {"size": (1920, 1080), "frames": 4, "rate": "2"},
    "the whole budget": {"size": (720, 1280), "frames": 60, "rate": "2"},
    "the most frames": {"size": (96, 64), "frames": 1000, "rate": "2"},
    "tiny": {"size": (40, 30), "frames": 2, "rate": "30"},
}


def encode(tokenizer: Any, case: dict[str, Any]) -> dict[str, Tensor]:
    size = {"shortest_edge": 4096, "longest_edge": case.get("video_max_tokens", BUDGET) * 2 * TOKEN_PIXELS**2}
    videos = Qwen3VLVideoProcessor(**PREPROCESSOR | {"size": size}, cap_pixels_per_frame=True)
    processor = Qwen3VLProcessor(Qwen2VLImageProcessor(**PREPROCESSOR), tokenizer, videos)
    messages = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": QUESTION}]}]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=False, tokenize=False)
    inputs = processor(
        text=[text.replace("<|image_pad|>", "<|video_pad|>")],
        videos=[np.stack([np.asarray(frame) for frame in films.frames(case)])],
        video_metadata=[VideoMetadata(total_num_frames=case["frames"], fps=float(Fraction(case["rate"])))],
        fps=case.get("video_fps", 2),
        return_tensors="pt",
    )
    return {name: values for name, values in inputs.items() if name not in ("attention_mask", "video_metadata")}


def answer(model: Any, inputs: dict[str, Tensor]) -> dict[str, Any]:
    """The best logprobs along the greedy reply, up to its first near tie. As a control, also those that it would get
    if each row of a frame took a position of its own."""
    start, model.model.rope_deltas = inputs["input_ids"].shape[1], None
    tokens = model.generate(**inputs, do_sample=False, max_new_tokens=LENGTH)[:, :-1]
    kinds = torch.nn.functional.pad(inputs["mm_token_type_ids"], (0, tokens.shape[1] - start))
    whole = inputs | {"input_ids": tokens, "mm_token_type_ids": kinds}

    def logprobs(**more: Tensor) -> list[dict[int, float]]:
        best = model(**whole, **more, use_cache=False).logits[0, start - 1 :].log_softmax(-1).topk(TOP)
        values = best.values.double().round(decimals=3).tolist()
        return [dict(zip(ids, row, strict=True)) for ids, row in zip(best.indices.tolist(), values, strict=True)]

    right = logprobs()
    leads = [first - second for first, second, *_ in map(dict.values, right)]
    length = next((place + 1 for place, lead in enumerate(leads) if lead < MARGIN), len(right))
    flat = logprobs(position_ids=torch.arange(tokens.shape[1]).expand(3, 1, -1))
    return {"logprobs": right[:length], "without_mrope": flat[:length]}


def main() -> None:
    folder = Path(__file__).parent
    (model, tokenizer), lines = restore(folder), []
    for name, case in (ANSWERED | COUNTED).items():
        inputs = encode(tokenizer, case)
        found = {"question": QUESTION, "prompt_tokens": inputs["input_ids"].shape[1]}
        found |= answer(model, inputs) if name in ANSWERED else {}
        lines.append(f"{json.dumps(name)}: {json.dumps(case | found, separators=(',', ':'))}")
    (folder / "videos.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
