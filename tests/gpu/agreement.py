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

from gpu.rig import LEASE, POISON, Rig
from gpu.servers import Json, Server, letters, new_picture, text

Scored = list[tuple[str, float]]


def scored(server: Server, content: str | list[Json], tokens: int) -> Scored:
    """A reply's tokens, each with the logprob of the runner-up, which is what the context moves."""
    reply = server.chat(content, tokens, logprobs=True, top_logprobs=2, cache_prompt=False)
    return [(each["token"], each["top_logprobs"][1]["logprob"]) for each in reply["choices"][0]["logprobs"]["content"]]


def alone_and_at_once(server: Server, contents: list[str | list[Json]]) -> list[Scored]:
    with ThreadPoolExecutor(len(contents)) as pool:
        alone = [scored(server, content, 32) for content in contents]
        return alone + list(pool.map(lambda content: scored(server, content, 32), contents))


def distance(replies: list[Scored], references: list[Scored]) -> Json:
    """The differences up to and at the token where two replies part, and the runners-up at each parting."""
    differences, partings = [], []
    for reply, reference in zip(replies, references, strict=True):
        for (token, value), (other_token, other_value) in zip(reply, reference, strict=True):
            differences.append(abs(value - other_value))
            if token != other_token:
                partings.append([value, other_value])
                break
    return {"mean": fmean(differences), "most": max(differences), "tokens": len(differences), "partings": partings}


def decoder(rig: Rig) -> Json:
    """On the small model, whose output depends on its context. The last figure shows what a wrong state looks like."""
    contents: list[str | list[Json]] = [letters(20), [new_picture(512), text(letters(30))], letters(700), letters(3000)]
    small = replace(rig, models=rig.models / "small")
    sizes = f"{LEASE} -c 16384 --image-max-tokens 256"
    flags = f"{sizes} --spec-draft-n-min 3 --spec-draft-n-max 3"
    starting = [
        small.sublet(flags, env=POISON),
        small.sublet(f"{sizes} --spec-type none", env=POISON),
        small.sublet(flags, env={"SUBLET_STOCK_KERNELS": "1"}),
        small.sublet(f"{flags} --device none -t 4"),
    ]
    with ExitStack() as stack:
        own, plain, stock, cpu = (alone_and_at_once(stack.enter_context(server), contents) for server in starting)
    return {
        "stock_from_cpu": distance(stock, cpu),
        "own_from_cpu": distance(own, cpu),
        "own_without_drafts_from_cpu": distance(plain, cpu),
        "own_from_stock": distance(own, stock),
        "another_prompt": distance(own[1:] + own[:1], own),
    }


def variants(rig: Rig) -> Json:
    """Experts in host memory, the other drafters and streamed weights, against the CPU, with the arena poisoned."""
    contents: list[str | list[Json]] = [letters(20), [new_picture(512), text(letters(30))], letters(700)]
    small = replace(rig, models=rig.models / "small")
    common = f"{LEASE} -c 16384 --image-max-tokens 256 -t 2 --spec-draft-n-min 3 --spec-draft-n-max 3"
    extras = ["--cpu-moe", "--n-cpu-moe 2", "-ot ffn_down_exps=CPU", "--mmproj-mode stream"]
    extras += [f"--spec-type draft-simple -md {small.models / 'model.gguf'}", "--spec-type draft-mtp,ngram-simple"]
    starting = [small.sublet(f"{common} {extra}", env=POISON) for extra in ["--device none", *extras]]
    with ExitStack() as stack:
        servers = [stack.enter_context(server) for server in starting]
        cpu, *others = (alone_and_at_once(server, contents) for server in servers)
        drafted = [server.chat(letters(20), 32)["timings"]["draft_n"] for server in servers[1:]]
    return {
        extra: distance(replies, cpu) | {"drafted": count}
        for extra, replies, count in zip(extras, others, drafted, strict=True)
    }


def embeddings_of(rig: Rig, models: Path, width: int, height: int) -> Json:
    """Needs sublet-llama's example compare_embeddings beside the binary."""
    y, x = np.mgrid[:height, :width]
    rings = np.hypot(x - width / 3, y - height / 2) % 64 * 4
    pixels = np.stack([x * 255 / width, rings, (x // 40 + y // 24) % 2 * 255], axis=-1).astype(np.uint8).tobytes()
    folder = rig.sublet_path.parent
    command = [folder / "compare_embeddings", folder / "libggml-cuda.so", models / "model.gguf", models / "mmproj.gguf"]
    env = os.environ | {"LD_LIBRARY_PATH": f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}"}
    result: Json = json.loads(
        subprocess.check_output([*map(str, command), str(width), str(height)], input=pixels, env=env)
    )
    return result


def embeddings(rig: Rig) -> Json:
    """At a size that cuts products into slices, and leaves the last tiles of queries and keys partly empty."""
    return embeddings_of(rig, rig.models, 1120, 992)


def real_embeddings(rig: Rig) -> Json:
    return embeddings_of(rig, rig.models / "smolvlm", 512, 384)
