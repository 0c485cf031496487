"""The benchmark's parts: which servers each starts, with which flags, and what it asks of them."""

import argparse
import re
import subprocess
from collections.abc import Callable
from functools import partial

from gpu import bf16, card, disk, profiling, qwen4, starting
from gpu.comparison import Figures, Work, compare, record
from gpu.exactness import expect
from gpu.measures import DEEP, Measures
from gpu.rig import Rig
from gpu.servers import Json, Server
from gpu.video import Video
from models.shaped import MIXES, TEMPLATE

# What a 24 GB card has free, an RTX 3090 that drives no display, and a 16 GB card that loses as much as the first.
FREE_MIB, DENSE_FREE_MIB, SMALL_FREE_MIB = 22_300, 24_100, 14_100
# What Sublet's plan leaves spare, and how far the check of a card lets it be exceeded.
SPARE_MIB, BEYOND_PLAN_MIB = 256, 128
CACHE = "-ctk q4_0 -ctv q4_0"
MTP = "--spec-type draft-mtp --spec-draft-n-max 3"
QWEN = f"{CACHE} -fa on {MTP}"
# With 80 GB free the plan would keep the encoder resident.
SUBLET = "-ub 2048 --mmproj-mode lease"
PEER_QWEN = "-ctkd q4_0 -ctvd q4_0 -bs"
PEER_ON_CARD = "-ngl 99 --fit off"
# After a line feed the synthetic models always say the same, and replies side by side would share all their experts.
UNLIKE_REPLIES = TEMPLATE.replace("assistant\n", "assistant\n>").replace(
    "{{ m.content }}", "{% if m.role == 'assistant' %}>{% endif %}{{ m.content }}"
)


class Parts:
    def __init__(self, rig: Rig, args: argparse.Namespace) -> None:
        self.rig, self.args, self.measures = rig, args, Measures(rig, args.runs)

    def by_name(self) -> dict[str, tuple[str, Callable[[], object]]]:
        """Each with its model. Those with the same function share their servers."""
        parts: dict[str, tuple[str, Callable[[], object]]] = {
            **dict.fromkeys(("short", "long", "video"), ("qwen", self.one_slot)),
            "four": ("qwen", self.four),
            "no-overlap": ("qwen", self.no_overlap),
            "16gb": ("qwen", self.small_card),
            "cores": ("qwen", self.cores),
            "start": ("qwen", self.starts),
            "cold": ("qwen", self.cold_start),
            "disk": ("qwen", self.disk_cache),
            "profile": ("qwen", partial(self.profile, "qwen")),
            "qwen4": ("qwen4", self.qwen4),
            "million": ("qwen4", self.million),
            "profile-qwen4": ("qwen4", partial(self.profile, "qwen4")),
            "bf16": ("tower", self.bf16),
            "gemma": ("gemma", self.gemma),
            "dense": ("dense", self.dense_plan),
            "dense-speed": ("dense-Q4_K_M", self.dense_speed),
            "profile-dense": ("dense-Q4_K_M", partial(self.profile, "dense-Q4_K_M", vision=False)),
        }
        return parts | {mix: (mix, partial(self.mix, mix)) for mix in MIXES}

    def start(self, ours: str, theirs: str, device: bool = True, **env: str) -> dict[str, Server]:
        return {"sublet": self.rig.sublet(ours, env, device)} | self.peer(theirs, device, **env)

    def peer(self, flags: str, device: bool = True, **env: str) -> dict[str, Server]:
        return {"peer": self.rig.start(self.args.peer.absolute(), flags, env, device)} if self.args.peer else {}

    def sized_flags(self, model: str, context: int, slots: int, vision: bool = True) -> str:
        flags = f"{self.rig.files(model, vision)} {QWEN} -c {16384 if self.rig.on_cpu else context} -np {slots}"
        if slots > 1:
            template = self.rig.work / "unlike-replies.jinja"
            template.write_text(UNLIKE_REPLIES)
            flags += f" --chat-template-file {template}"
        return flags + " --image-max-tokens 64" * self.rig.on_cpu

    def qwen_flags(self, slots: int = 1, model: str = "qwen", context: int = 262144) -> tuple[str, str]:
        flags = self.sized_flags(model, context, slots)
        theirs = f"{flags} -ub {self.args.peer_ub} {PEER_QWEN} {PEER_ON_CARD}" + " -kvu" * (slots > 1)
        return f"{flags} {SUBLET}", theirs

    def one_slot(self) -> None:
        servers, works = self.start(*self.qwen_flags()), list[Work]()
        if "video" in self.args.parts:
            self.rig.attempt("making videos", lambda: works.append(Video(self.rig, self.args.runs).first_token))
        works += [self.measures.short, self.measures.pictures, self.measures.samplers] * ("short" in self.args.parts)
        works += [self.measures.long] * ("long" in self.args.parts)
        figures = compare(self.rig, "Qwen, one slot", servers, works, peaks=True)
        peak, planned = figures["peak memory, MiB"], figures.get("planned memory, MiB", FREE_MIB)
        expect(self.rig.on_cpu or peak <= planned + BEYOND_PLAN_MIB, f"Sublet took {peak} MiB, and planned {planned}")
        expect(peak <= FREE_MIB, f"Sublet took {peak} MiB of {FREE_MIB}")

    def four(self) -> None:
        servers = self.start(*self.qwen_flags(slots=4))
        compare(self.rig, "Qwen, four slots", servers, [self.measures.agents, self.measures.clients])

    def no_overlap(self) -> None:
        """Neither server starts a kernel before the last has ended, which only Hopper and later cards can."""
        servers = self.start(*self.qwen_flags(), device=True, GGML_CUDA_PDL="0")
        compare(self.rig, "Qwen, launches not overlapped", servers, [self.measures.decode_and_prompt])

    def text_only(self, title: str, model: str, sizes: str, work: Work) -> None:
        flags = f"{self.rig.files(model, vision=False)} {QWEN} -np 1 {sizes}"
        compare(self.rig, title, self.start(flags, f"{flags} {PEER_QWEN} {PEER_ON_CARD}"), [work])

    def mix(self, name: str) -> None:
        """With these sizes two servers of the largest file fit in 80 GB."""
        self.text_only(f"Qwen in {name}", name, "-c 8192 -ub 512", self.measures.decode)

    def dense_speed(self) -> None:
        self.text_only("Dense 27B in Q4_K_M", "dense-Q4_K_M", "-c 32768 -ub 2048", self.measures.decode_and_prompt)

    def small_card(self) -> None:
        """Each server decides what goes to the host. The peer is told what to leave of what Sublet has left."""
        flags = f"{self.sized_flags('qwen', 32768, slots=1)} -t {self.args.threads}"
        sublet = self.rig.sublet(f"{flags} --memory-limit {SMALL_FREE_MIB}").healthy()
        margin = SPARE_MIB + (0 if self.rig.on_cpu else card.free_mib() - SMALL_FREE_MIB)
        servers = {"sublet": sublet} | self.peer(f"{flags} {PEER_QWEN} --fit on --fit-target {margin}")
        peak = compare(self.rig, "A 16 GB card", servers, [self.measures.decode], peaks=True)["peak memory, MiB"]
        expect(peak <= SMALL_FREE_MIB, f"Sublet took {peak} MiB of {SMALL_FREE_MIB}")

    def cores(self) -> None:
        flags = f"{self.rig.files('qwen', vision=False)} {MTP} -c 4096 -np 1 -t {self.args.threads} --device none"
        servers = self.start(flags, f"{flags} -ngl 0 --fit off", device=False)
        compare(self.rig, "Qwen on the CPU", servers, [self.measures.on_cores])

    def sparse(self, sublet: Server) -> None:
        if not self.rig.on_cpu:
            self.rig.attempt("Qwen4's forms", partial(qwen4.kernel_forms, sublet))

    def qwen4(self) -> None:
        servers = self.start(*self.qwen_flags(model="qwen4"))
        self.sparse(servers["sublet"])
        compare(self.rig, "Qwen4", servers, [self.measures.deep], peaks=True)

    def million(self) -> None:
        """Qwen4's whole context in what a 24 GB card has free. The peer does not fit."""

        def at_the_end(name: str, server: Server) -> Figures:
            return self.measures.deep(name, server, (1 << 20) - 8192) | {"tokens in RAM": qwen4.far_tokens(server)}

        sublet = self.rig.sublet(f"{self.qwen_flags(model='qwen4', context=1 << 20)[0]} --memory-limit {FREE_MIB}")
        self.sparse(sublet)
        figures = compare(self.rig, "Qwen4, a million tokens", {"sublet": sublet}, [at_the_end], peaks=True)
        expect(figures["peak memory, MiB"] <= FREE_MIB, f"Sublet took more than {FREE_MIB} MiB: {figures}")

    def bf16(self) -> None:
        record(self.rig, "Encoding an image", "sublet").update(bf16.measure(self.rig, self.args.runs))

    def gemma(self) -> None:
        flags = f"{self.rig.files('gemma', vision=False)} -c {max(self.rig.sized(32768), 4096)} -fa on -np 1 -ub 2048"
        servers = self.start(flags, f"{flags} -bs {PEER_ON_CARD}")
        compare(self.rig, "Gemma 4", servers, [self.measures.decode_and_prompt])

    def dense_plan(self) -> Json:
        """The context that the plan finds with vision, beside that without."""
        flags, plans = f"{CACHE} --memory-limit {DENSE_FREE_MIB} {self.rig.device_flags}", {}
        for name, vision in ("text only", False), ("with vision", True):
            command = f"plan {self.rig.files('dense', vision)} {flags}"
            plans[name] = subprocess.check_output([self.rig.sublet_path, *command.split()], text=True, timeout=60)
            context = int(re.findall(r"Context +(\d+)", plans[name])[0])
            record(self.rig, "Dense 27B in Q6_K", "sublet")[f"context, {name}"] = context
        return plans

    def starts(self) -> None:
        ours, theirs = self.qwen_flags()
        programs = {"sublet": (self.rig.sublet_path, ours)}
        if self.args.peer:
            programs["peer"] = self.args.peer.absolute(), theirs
        with self.rig.models.paused(), self.rig.meter.resting():
            for name, (program, flags) in programs.items():
                starts = starting.Starts(self.rig, name, program, flags, record(self.rig, "Starting", name))
                self.rig.attempt(f"{name} starts", partial(starts.to_health, self.args.runs))
                self.rig.attempt(f"{name} switches", partial(starts.switch, self.rig.sized(DEEP)))

    def cold_start(self) -> None:
        flags, figures = self.qwen_flags()[0], record(self.rig, "Starting", "sublet")
        with self.rig.models.paused(), self.rig.meter.resting():
            starting.Starts(self.rig, "sublet", self.rig.sublet_path, flags, figures).from_cold_disk()

    def disk_cache(self) -> None:
        flags, figures = self.qwen_flags()[0], record(self.rig, "The cache on disk", "sublet")
        with self.rig.models.paused():
            figures |= disk.measure(self.rig, flags, self.rig.sized(DEEP), self.args.runs)

    def profile(self, model: str, vision: bool = True) -> None:
        figures = profiling.profile(self.rig, model, f"{self.sized_flags(model, 262144, 4, vision)} {SUBLET}")
        record(self.rig, f"A round of {model}", "sublet").update(figures)
