"""Check that adapters, Gemma with its assistant, the dense model, Qwen4, YaRN and sounds agree with llama-server.

    cd tests && ../.cache/venv/bin/python -m peer.compare_variants PATH/TO/llama-server

Replies must agree in text and logprobs, and differ from the other replies of their kind.
"""

import argparse
import sys
from pathlib import Path

from harness import Reply, Server, models, pictures, user
from harness.chat import Json, chat_body
from harness.results import difference
from harness.sounds import chord, encode, hear
from peer.compare_prompts import llama_server, post

COMMON = ["-c", "4096", "-np", "1", "-t", "1", "-dev", "none", "-fa", "off"]
NOISE = 0.02


def check(binary: Path, title: str, flags: list[str], requests: list[Json]) -> bool:
    bodies = [chat_body(max_tokens=100, cache_prompt=False, **request) for request in requests]
    with Server(*flags, *COMMON) as server, llama_server(binary, [*flags, *COMMON]) as peer:
        ours, theirs = ([Reply.of(post(url, "/v1/chat/completions", b)) for b in bodies] for url in (server.url, peer))
    agreed = True
    for index, (reply, reference) in enumerate(zip(ours, theirs, strict=True)):
        apart, control = difference(reply, reference, NOISE), difference(reply, theirs[index - 1], NOISE)
        drafts = (
            f"{reply.accepted} of {reply.drafted} drafts accepted, {reference.accepted} of {reference.drafted} there"
        )
        print(f"{title} {index}: {apart or 'agrees'}; the control {'differs' if control else 'agrees too'}; {drafts}")
        agreed &= not apart and bool(control)
    return agreed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_server", type=Path, help="llama-server, built from the tree in .cache/upstream")
    binary = parser.parse_args().llama_server

    both = f"{models.adapter('law')},{models.adapter('art')}"
    scales = [(0, 0), (1, 0), (0, 1), (0.5, 1)]
    choices = [[{"id": index, "scale": scale} for index, scale in enumerate(pair)] for pair in scales]
    flags = ["-m", str(models.tiny().model), "--lora", both, "--spec-type", "none"]
    adapters = check(binary, "adapters", flags, [{"messages": "Hello", "lora": lora} for lora in choices])

    gemma = models.family("gemma")
    flags = [*gemma.flags, "-md", str(gemma.folder / "assistant.gguf"), "--spec-type", "draft-mtp"]
    flags += ["--spec-draft-n-min", "3", "--spec-draft-n-max", "3", "--spec-draft-p-min", "0"]
    flags += ["--image-min-tokens", "70"]
    questions = [[user(pictures.noise(seed, (480, 480)), "What is this?")] for seed in (1, 2)]
    assistant = check(binary, "Gemma", flags, [{"messages": messages} for messages in [*questions, [user("Count.")]]])
    flags = [*models.dense().flags, "--spec-type", "draft-mtp", "--spec-draft-n-max", "3"]
    dense = check(binary, "dense", flags, [{"messages": messages} for messages in [*questions, [user("Count.")]]])
    long = [user(" ".join(str(number * 37 % 1000) for number in range(99)), pictures.noise(3, (320, 96)), "And?")]
    flags = [
        "--spec-type",
        "draft-mtp",
        "--spec-draft-n-min",
        "3",
        "--spec-draft-n-max",
        "3",
        "--spec-draft-p-min",
        "0",
    ]
    flags += ["-ctk", "f32", "-ctv", "f32", "--image-min-tokens", "8"]
    requests = [{"messages": messages} for messages in (long, [user("Count. " * 40)], [user("Count.")])]
    qwen4 = [
        check(binary, f"Qwen4 {layout}", [*models.qwen4(*layout).flags, *flags], requests)
        for layout in ((), ("--merged", "--fp8"))
    ]

    yarn = ["--rope-scaling", "yarn", "--rope-scale", "4", "--yarn-orig-ctx", "1024"]
    scaled = [
        check(binary, f"{name} with YaRN", [*model.flags, *flags, *yarn], requests)
        for name, model in (("Qwen3.6", models.tiny()), ("Qwen4", models.qwen4()))
    ]

    sounds = [{"messages": hear(encode(chord(seed, seconds)))} for seed, seconds in ((1, 2), (2, 2), (3, 29))]
    heard = [
        check(binary, name, ["-m", str(model.model), "--mmproj", str(models.audio(name))], sounds)
        for name, model in (("conformer", gemma), ("frames", gemma), ("whisper", models.tiny()))
    ]
    sys.exit(0 if all([adapters, assistant, dense, *qwen4, *scaled, *heard]) else 1)


if __name__ == "__main__":
    main()
