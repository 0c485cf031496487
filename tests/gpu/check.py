"""Checks that Sublet computes rightly on a card, in at most three minutes. docs/contributing.md explains each check."""

import re
import subprocess
from functools import partial

from gpu import exactness, qwen4, rounding
from gpu.exactness import expect
from gpu.rig import Rig, argument_parser
from gpu.servers import Json, Server, letters, new_picture, text
from miniature import check as miniature
from models.shaped import KERNEL_FORMATS

POISON = {"SUBLET_POISON_ARENA": "1", "SUBLET_LOG": "info,sublet_encoder=debug"}
PINNED = "--spec-draft-n-min 3 --spec-draft-n-max 3"
# The miniature's servers: their flags, their slots, and how far their logprobs may be from transformers'.
MINIATURES = {
    "f16 cache": ("--mmproj-mode lease", 1, 0.15),
    "q8_0 cache, streamed encoder": ("--mmproj-mode stream -ctk q8_0 -ctv q8_0", 2, 0.15),
    "q4_0 cache, four slots": ("--mmproj-mode lease -ctk q4_0 -ctv q4_0", 4, 0.3),
}
# Other ways of running, each tried on a quarter of the cases: their flags, variables and draft depth.
VARIANTS = {
    "experts on the host": (f"{PINNED} --cpu-moe", {}, 3),
    "half the layers on the host": (f"{PINNED} -ngl 3", {}, 3),
    "no flash attention": (f"{PINNED} -fa off", {}, 3),
    "the encoder in the decoder's process": (f"{PINNED} --encoder-process decoder", {}, 3),
    "the stock runner": ("--spec-type none", {"SUBLET_STOCK_RUNNER": "1"}, 0),
}
NO_KERNEL = "plain: no kernel serves"
# The plan leaves 256 MiB spare, and the driver's own use varies from card to card.
OVER_PLAN_MIB = 128


def forms(server: Server, kernels: bool) -> Json:
    """An operation has our kernel only if that has passed the self-check."""
    listed: Json = server.healthy().get("/props").json()["forms"]
    ours = [name for name, form in listed.items() if form == "kernel"]
    if kernels:
        dropped = {name: form for name, form in listed.items() if name not in ours and not form.startswith(NO_KERNEL)}
        expect(not dropped, f"the self-check has dropped kernels: {dropped}")
        for operation in "attention in", "delta net", "routed experts":
            expect(any(name.startswith(operation) for name in ours), f"no kernel for {operation}: {listed}")
    else:
        expect(bool(listed) and not ours, f"not all forms are plain: {listed}")
    return listed


def answers(server: Server, slots: int, distance: float, depth: int, stride: int) -> str:
    cases = miniature.CASES[::stride]
    missed = miniature.misses(server.healthy().url, depth, slots, distance, cases)
    expect(not missed, f"not as in transformers: {missed}")
    expect(exactness.HOLDING in server.log.read_text(), "no picture took a lease")
    return f"{len(cases)} cases right"


def memory(rig: Rig) -> Json:
    """Alone on the card: replies side by side, then a long prompt that ends in the largest picture."""
    rig.meter.reset()
    sizes, length = ("-c 8192 -ub 256", 2000) if rig.on_cpu else ("-c 131072 -ub 2048", 60_000)
    server = rig.sublet(f"{slice_flags(rig)} {sizes} --mmproj-mode lease").healthy()
    plan = server.plan()
    with exactness.Talker(server, 100):
        server.chat(letters(20), 100)
        server.chat([text(letters(length)), new_picture(2048)], 16)
    peak = rig.meter.peak_of(server.stop)
    # On the CPU the plan leaves out the programs themselves, and pages count only once they are touched.
    least, most = (0, plan["total"] + 512) if rig.on_cpu else (plan["total"] * 3 // 4, plan["total"] + OVER_PLAN_MIB)
    expect(least < peak <= most, f"the peak is {peak} MiB, and the plan {plan}")
    return {"peak": peak, "plan": plan}


def small(rig: Rig) -> None:
    files, stride = " ".join(miniature.FLAGS), 8 if rig.on_cpu else 1
    miniatures = {
        name: rig.sublet(f"{files} -c 8192 {PINNED} {flags} -np {slots}", POISON)
        for name, (flags, slots, _) in MINIATURES.items()
    }
    variants = {
        name: rig.sublet(f"{files} -c 8192 -np 1 -t 2 --mmproj-mode lease {flags}", POISON | env)
        for name, (flags, env, _) in VARIANTS.items()
    }
    tiny = rig.sublet(f"{rig.files('tiny', vision=False)} -c 4096 -ub 128 {PINNED} --spec-type draft-mtp,ngram-simple")
    for name, server in miniatures.items():
        rig.attempt(f"forms, {name}", partial(forms, server, not rig.on_cpu))
        rig.attempt(f"miniature, {name}", partial(answers, server, *MINIATURES[name][1:], 3, stride))
    for name, server in variants.items():
        rig.attempt(f"miniature, {name}", partial(answers, server, 1, 0.3, VARIANTS[name][2], 4 * stride))
    rig.attempt("ties", lambda: rounding.ties(tiny.healthy()))


def slice_flags(rig: Rig) -> str:
    return f"{rig.files('slice')} {PINNED} -ctk q4_0 -ctv q4_0 -np 3 --image-max-tokens {256 if rig.on_cpu else 4096}"


def wide(rig: Rig) -> None:
    # So small a pool lies whole in the part of the arena that is lent.
    flags, scale = f"{slice_flags(rig)} -c 16384 -ub 512", 32 if rig.on_cpu else 1
    leased = rig.sublet(f"{flags} --mmproj-mode lease", POISON)
    resident = rig.sublet(f"{flags} --mmproj-mode resident")
    plain = rig.sublet(f"{flags} --mmproj-mode resident", {"SUBLET_STOCK_KERNELS": "1"})
    rig.attempt("forms, full width", partial(forms, leased, not rig.on_cpu))
    rig.attempt("forms, none of ours", partial(forms, plain, False))
    rig.attempt("kernels", lambda: rounding.kernels(resident.healthy(), plain.healthy(), scale))
    rig.attempt("repeats", lambda: exactness.repeats(leased.healthy(), resident.healthy()))
    rig.attempt("leases", lambda: exactness.leases(leased.healthy(), resident.healthy(), 6 if rig.on_cpu else 32))
    rig.attempt("kills", lambda: exactness.kills(leased.healthy(), resident.healthy(), 0 if rig.on_cpu else 0.06))


def every_format(rig: Rig) -> None:
    def listed() -> list[str]:
        command = f"{rig.sublet_path} plan {rig.files('formats', vision=False)} -c 4096 {rig.device_flags}"
        plan = subprocess.check_output(command.split(), text=True, timeout=90)
        # A rehearsal's model is all in floats.
        kinds = "" if rig.on_cpu else "(?!b?f16|f32)"
        found = re.findall(f"(?:routed experts|matmul) in {kinds}.*", plan)
        ending, least = ("plain: no GPU", 1) if rig.on_cpu else (": kernel", 2 * len(KERNEL_FORMATS) + 1)
        expect(len(found) >= least and all(line.endswith(ending) for line in found), f"a format has no kernel: {found}")
        return found

    rig.attempt("every format", listed)


def alone(rig: Rig) -> None:
    rig.attempt("memory", partial(memory, rig))


# Each stage with its models.
STAGES = {
    "small": (small, "tiny"),
    "wide": (wide, "slice"),
    "qwen4": (qwen4.check, "small-qwen4 deep-qwen4"),
    "formats": (every_format, "formats"),
    "memory": (alone, "slice"),
}


def check(rig: Rig, stages: list[str]) -> None:
    rig.models.order(model for stage in stages for model in STAGES[stage][1].split())
    for stage in stages:
        STAGES[stage][0](rig)
        rig.stop_servers()


def main() -> None:
    parser = argument_parser(__doc__, seconds=170)
    parser.add_argument("--only", nargs="+", choices=STAGES, default=list(STAGES), help="these stages")
    args = parser.parse_args()
    rig = Rig(args, "check")
    rig.run(partial(check, rig, args.only), args.seconds)


if __name__ == "__main__":
    main()
