"""The least that a round must read of a model's weights, by the sizes of the tensors in its file."""

import re
import struct
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import gguf

STRING, ARRAY = 8, 9
# Of the other types of value, by number.
CODES = "BbHhIif?  Qqd"


def number(file: BinaryIO, code: str) -> Any:
    return struct.unpack(f"<{code}", file.read(struct.calcsize(f"<{code}")))[0]


def value(file: BinaryIO, kind: int) -> Any:
    if kind == ARRAY:
        kind = number(file, "I")
        return [value(file, kind) for _ in range(number(file, "Q"))]
    return file.read(number(file, "Q")).decode() if kind == STRING else number(file, CODES[kind])


def header(path: Path) -> tuple[dict[str, Any], dict[str, int]]:
    """The settings, and each tensor's bytes. gguf's own reader takes many seconds over a full vocabulary."""
    with path.open("rb") as file:
        file.seek(8)
        tensor_count, setting_count = number(file, "Q"), number(file, "Q")
        settings = {value(file, STRING): value(file, number(file, "I")) for _ in range(setting_count)}
        sizes = {}
        for _ in range(tensor_count):
            name, shape = value(file, STRING), [number(file, "Q") for _ in range(number(file, "I"))]
            count, size = gguf.GGML_QUANT_SIZES[number(file, "I")]
            sizes[name] = prod(shape) // count * size
            number(file, "Q")
    return settings, sizes


def of_round(path: Path, drafts: int) -> dict[str, float]:
    """In MB, for one reply. Its tokens choose experts independently, and one that several choose is read once."""
    settings, sizes = header(path)
    architecture = settings["general.architecture"]
    blocks, experts, used = (
        settings.get(f"{architecture}.{key}") or 1 for key in ("block_count", "expert_count", "expert_used_count")
    )
    head = sizes.pop("output.weight")
    # Of these a token needs a few rows.
    sizes = {name: size for name, size in sizes.items() if not re.match("(per_layer_)?token_embd", name)}

    def total(in_mtp: bool, routed: bool) -> int:
        own = (name for name in sizes if name.startswith(f"blk.{blocks - 1}.") == in_mtp)
        return sum(sizes[name] for name in own if ("_exps." in name) == routed)

    needed = {
        "routed experts": total(False, True) * (1 - (1 - used / experts) ** (drafts + 1)),
        "other layers' weights": total(False, False),
        "output head": head,
        "drafts' MTP block": drafts * (total(True, False) + total(True, True) * used / experts),
        "drafts' whole output head": drafts * head,
    }
    return {part: size / 1e6 for part, size in needed.items()}
