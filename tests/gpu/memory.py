"""What fits on a card with 22,300 MiB free, what the lease costs, and whether it changes any output."""

import json
import re
from contextlib import ExitStack
from statistics import median

from gpu import card
from gpu.rig import POISON, SUBLET_FLAGS, Rig
from gpu.servers import Json, Server, StartError, letters, new_picture, text

FREE_MIB = 22_300


def work(server: Server, prompt_tokens: int) -> Json:
    """Decodes, then answers a long prompt that ends in the largest picture."""
    server.chat(letters(20), 300)
    reply = server.chat([text(letters(prompt_tokens)), new_picture(2048)], 64)
    return {"usage": reply["usage"], "timings": reply["timings"]}


def plan(server: Server) -> Json:
    owners = re.findall(r'^sublet_memory_bytes\{owner="(\w+)"\} (\S+)', server.get("/metrics"), re.MULTILINE)
    mib = {owner: round(float(size) / card.MIB) for owner, size in owners}
    context = json.loads(server.get("/props"))["default_generation_settings"]["n_ctx"]
    return {"context": context, "total_mib": sum(mib.values()), "mib": mib}


def lease_times(server: Server) -> Json:
    timings = [server.chat([new_picture(512), text(letters(20))], 4)["timings"] for _ in range(9)]
    both = sorted(each["lease_in_ms"] + each["lease_out_ms"] for each in timings)
    return {"in_plus_out_ms": median(both), "most_ms": both[-1], "last": timings[-1]}


def memory(rig: Rig) -> Json:
    results: Json = {}
    with card.only_free(FREE_MIB):
        meter = card.Meter()
        for flags, prompt_tokens in [("-ub 2048", 200_000), ("-ub 2048 --single-process", 16_000), ("-ub 512", 16_000)]:
            meter.wait_until_empty()
            with rig.sublet(f"{SUBLET_FLAGS} {flags} --metrics") as server:
                result = {"plan": plan(server), "at_start_mib": meter.now(), "lease": lease_times(server)}
                results[f"sublet {flags}"] = result | work(server, prompt_tokens) | {"peak_mib": meter.peak}
                print(flags, json.dumps(results[f"sublet {flags}"]), flush=True)
        meter.wait_until_empty()
        try:
            with rig.peer("-np 1 -ub 2048"):
                results["peer -ub 2048, little free"] = "starts"
        except StartError as error:
            results["peer -ub 2048, little free"] = f"fails: {error}"
    return results


def peer_memory(rig: Rig) -> Json:
    """llama-server with the whole card, on the same work."""
    results: Json = {}
    meter = card.Meter()
    for flags in ("-ub 2048", "-ub 512"):
        meter.wait_until_empty()
        with rig.peer(f"-np 1 {flags}") as server:
            results[flags] = work(server, 16_000) | {"peak_mib": meter.peak}
    return results


def identity(rig: Rig) -> Json:
    """Lease against resident, with the arena poisoned. The depth is fixed, since it picks the kernels that round."""
    flags = f"{SUBLET_FLAGS.replace('--mmproj-gpu-swap', '')} -ub 2048 --spec-draft-n-min 3 --mmproj-mode"
    question = text(letters(20))
    contents = [[new_picture(side), question] for side in (64, 64, 512, 1024, 2048)]
    starting = [rig.sublet(f"{flags} {mode}", env=POISON) for mode in ("lease", "resident")]
    with ExitStack() as stack:
        leased, resident = (
            [server.chat(content, 48, logprobs=True, top_logprobs=3)["choices"] for content in contents]
            for server in [stack.enter_context(each) for each in starting]
        )
    return {"identical": leased == resident, "another_picture_changes_it": leased[0] != leased[1]}
