"""How long a BF16 mmproj takes for an image, beside the same one in F16."""

import shutil
from pathlib import Path
from statistics import median

import numpy as np
from gguf import GGMLQuantizationType as Q
from gguf import GGUFReader

from gpu.rig import Rig
from gpu.servers import new_picture


def in_bf16(source: Path) -> Path:
    """A copy with its matrices in BF16, which takes the same room. The patches' convolution stays as it is."""
    copy = source.with_stem("mmproj-bf16")
    shutil.copyfile(source, copy)
    for tensor in GGUFReader(copy, "r+").tensors:
        if tensor.tensor_type == Q.F16 and tensor.data.ndim == 2:
            tensor.data.view(np.uint16)[:] = tensor.data.astype(np.float32).view(np.uint32) >> 16
            *_, kind, _offset = tensor.field.parts
            kind[0] = Q.BF16
    return copy


def measure(rig: Rig, runs: int) -> dict[str, float]:
    """The first image of each size is not counted."""
    flags = f"{rig.files('tower', vision=False)} -c 8192 -np 1 --mmproj-mode lease"
    f16, figures = rig.models.folder("tower") / "mmproj.gguf", {}
    files = {"F16": f16, "BF16": in_bf16(f16)}
    servers = {kind: rig.sublet(f"{flags} --mmproj {file}") for kind, file in files.items()}
    servers = {kind: server.healthy() for kind, server in servers.items()}
    with rig.models.paused():
        for side in (256,) if rig.on_cpu else (1024, 2048):
            for kind, server in servers.items():
                timings = [server.chat([new_picture(side)], 1)["timings"] for _ in range(runs + 1)][1:]
                figures[f"{side} px in {kind}, ms"] = median(each["encode_ms"] for each in timings)
    return figures
