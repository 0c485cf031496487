"""Whether Sublet's own kernels compute what llama.cpp's do, to within what separates those from the CPU."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np

from gpu.rig import POISON, Rig
from gpu.servers import Json, Server, letters, new_picture, text


def logprobs(server: Server, contents: list[str | list[Json]]) -> list[float]:
    """Of the runner-up at each token, which is what the context moves. Each prompt runs alone, then all at once."""

    def ask(content: str | list[Json]) -> list[float]:
        reply = server.chat(content, 32, logprobs=True, top_logprobs=2, cache_prompt=False)
        return [token["top_logprobs"][1]["logprob"] for token in reply["choices"][0]["logprobs"]["content"]]

    with ThreadPoolExecutor(len(contents)) as pool:
        return [value for reply in [*map(ask, contents), *pool.map(ask, contents)] for value in reply]


def decoder(rig: Rig) -> Json:
    """On the small model, whose output depends on its context. The last figure shows what a wrong state would look like."""
    contents: list[str | list[Json]] = [letters(20), [new_picture(512), text(letters(30))], letters(700), letters(3000)]
    small = replace(rig, models=rig.models / "small")
    flags = "-c 16384 --spec-draft-n-min 3 --spec-draft-n-max 3"
    starting = [
        small.sublet(flags, env=POISON),
        small.sublet("-c 16384 --spec-type none", env=POISON),
        small.sublet(flags, env={"SUBLET_STOCK_KERNELS": "1"}),
        small.sublet(f"{flags} --device none -t 4"),
    ]
    with ExitStack() as stack:
        own, plain, stock, cpu = (logprobs(stack.enter_context(server), contents) for server in starting)

    def distance(values: list[float], reference: list[float]) -> float:
        return fmean(abs(value - other) for value, other in zip(values, reference, strict=True))

    return {
        "stock_from_cpu": distance(stock, cpu),
        "own_from_cpu": distance(own, cpu),
        "own_without_drafts_from_cpu": distance(plain, cpu),
        "own_from_stock": distance(own, stock),
        "another_prompt": distance(cpu[32:] + cpu[:32], cpu),
    }


def embeddings_of(rig: Rig, models: Path, width: int, height: int) -> Json:
    """Needs sublet-llama's example compare_embeddings beside the binary."""
    y, x = np.mgrid[:height, :width]
    rings = np.hypot(x - width / 3, y - height / 2) % 64 * 4
    pixels = np.stack([x * 255 / width, rings, (x // 40 + y // 24) % 2 * 255], axis=-1).astype(np.uint8).tobytes()
    folder = rig.sublet_path.parent
    command = [folder / "compare_embeddings", folder / "libggml-cuda.so", models / "model.gguf", models / "mmproj.gguf"]
    env = os.environ | {"LD_LIBRARY_PATH": f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}"}
    result: Json = json.loads(subprocess.check_output([*map(str, command), str(width), str(height)], input=pixels, env=env))
    return result


def embeddings(rig: Rig) -> Json:
    """At a size that leaves the last tiles of queries and keys partly empty."""
    return embeddings_of(rig, rig.models, 480, 352)


def real_embeddings(rig: Rig) -> Json:
    return embeddings_of(rig, rig.models / "smolvlm", 512, 384)
