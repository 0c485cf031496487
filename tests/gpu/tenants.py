"""Where the encoder and the experts live: the four modes, smaller cards, and a dense model that fills the card."""

from dataclasses import replace
from statistics import median

from gpu import card
from gpu.memory import FREE_MIB, plan, work
from gpu.rig import Rig
from gpu.servers import Json, letters, new_picture, text

CACHE = "-ctk q4_0 -ctv q4_0 -fa on -np 1 --spec-draft-n-max 3"
# What cards of 16 and 12 GB have free, if as much is in use as on one of 24.
SMALL_CARDS = [FREE_MIB - 8192, FREE_MIB - 12_288]
# An RTX 3090 that drives no display.
DENSE_FREE_MIB = 24_100


def modes(rig: Rig) -> Json:
    """VRAM and time for each mode. The same pictures must give the same replies in the three that use the GPU."""
    contents = [[new_picture(1024), text(letters(20))] for _ in range(8)]
    results: Json = {}
    answers = {}
    meter = card.Meter()
    for mode in ("resident", "lease", "stream", "cpu"):
        meter.wait_until_empty()
        with rig.sublet(f"{CACHE} -c 262144 -ub 512 --spec-draft-n-min 3 --metrics --mmproj-mode {mode}") as server:
            asked = contents[:2] if mode == "cpu" else contents
            replies = [server.chat(content, 8, logprobs=True, top_logprobs=3) for content in asked]
            answers[mode] = [reply["choices"] for reply in replies]
            results[mode] = {
                "plan": plan(server),
                "peak_mib": meter.peak,
                "encode_ms": median(reply["timings"]["encode_ms"] for reply in replies[1:]),
                "wall_ms": median(reply["wall_ms"] for reply in replies[1:]),
                "as_resident": answers[mode] == answers["resident"][: len(asked)],
            }
    return results


def small_cards(rig: Rig) -> Json:
    """Each server places the experts itself. They take turns, since each needs all the room."""
    results: Json = {}
    measures = "--only decode-greedy,prompt,picture-1024 --runs 2 --tokens 200 --prompt-tokens 2048"
    for free in SMALL_CARDS:
        with card.only_free(free):
            meter = card.Meter()
            with rig.sublet(f"{CACHE} -c 32768 --metrics") as server:
                ours = {"plan": plan(server), "bench": rig.bench([server], measures), "peak_mib": meter.peak}
            meter.wait_until_empty()
            with rig.fitting_peer(f"{CACHE} -c 32768 --spec-type draft-mtp -ctkd q4_0 -ctvd q4_0 -bs") as server:
                theirs = {"bench": rig.bench([server], measures), "peak_mib": meter.peak}
        results[f"{free} MiB free"] = {"sublet": ours, "peer": theirs}
        print(free, "MiB free:", ours["plan"], "peaks", ours["peak_mib"], theirs["peak_mib"], flush=True)
    return results


def dense(rig: Rig) -> Json:
    """The context that the plan finds for the dense model with vision, beside that without."""
    rig, results = replace(rig, models=rig.models / "dense"), {}
    with card.only_free(DENSE_FREE_MIB):
        meter = card.Meter()
        with rig.sublet(f"{CACHE} --metrics", vision=False) as server:
            results["text only"] = plan(server)
        for flags in ("", "--single-process"):
            meter.wait_until_empty()
            with rig.sublet(f"{CACHE} --metrics {flags}") as server:
                results[f"vision {flags}"] = plan(server) | work(server, 2000) | {"peak_mib": meter.peak}
    return results
