"""Measures Sublet beside llama-server on one card with 80 GB. docs/contributing.md lists the parts."""

import argparse
import json
import re
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from gpu import disk, profiling, qwen4, starting
from gpu.rig import Rig, argument_parser
from gpu.servers import Json, Server, letters, new_image, text
from gpu.video import Video
from harness.chat import picture_part
from harness.pictures import data_url, encode

# What a 24 GB card has free, and an RTX 3090 that drives no display.
FREE_MIB, DENSE_FREE_MIB = 22_300, 24_100
# What the check of a card allows too.
BEYOND_PLAN_MIB = 128
CACHE = "-ctk q4_0 -ctv q4_0"
QWEN = f"{CACHE} -fa on --spec-type draft-mtp --spec-draft-n-max 3"
# With 80 GB free the plan would keep the encoder resident.
SUBLET = "-ub 2048 --mmproj-mode lease"
PEER = "-ngl 99 --fit off -bs"
DEPTHS = 32768, 131072, 245760
# Each part with its model.
PARTS = {"dense": "dense", "short": "qwen", "long": "qwen", "four": "qwen", "gemma": "gemma", "profile": "qwen"}
PARTS |= {"qwen4": "qwen4", "million": "qwen4", "disk": "qwen", "start": "qwen", "video": "qwen"}
PARTS |= {"profile-qwen4": "qwen4", "cold": "qwen"}
Figures = dict[str, float]


class Benchmark:
    def __init__(self, rig: Rig, args: argparse.Namespace) -> None:
        self.rig, self.args, self.table = rig, args, list[str]()
        self.qwen = f"{QWEN} -c {16384 if rig.on_cpu else 262144}" + " --image-max-tokens 64" * rig.on_cpu

    def sized(self, tokens: int) -> int:
        return tokens // 64 if self.rig.on_cpu else tokens

    def bench(self, name: str, server: Server, measures: str, runs: int) -> Figures:
        """Prints each figure as it comes."""
        sizes = f"--tokens {24 if self.rig.on_cpu else 400} --prompt-tokens {self.sized(8192)}"
        flags = f"--json --only {measures} --runs {runs} {sizes} --system-tokens {self.sized(24_000)} --timeout 400"
        command = [str(self.rig.sublet_path), "bench", server.url, *flags.split()]
        with tempfile.TemporaryFile() as report:
            with subprocess.Popen(command, stdout=report, stderr=subprocess.PIPE, text=True) as process:
                for line in process.stderr or ():
                    self.rig.say(f"{name}: {line.strip()}")
            report.seek(0)
            rows = json.load(report)["measures"]
        self.rig.results.setdefault("bench", []).append({name: rows})
        results = {f"{row['name']}, {row['unit']}": row["results"][0] for row in rows}
        self.rig.failed += [f"{name}: {row}" for row, result in results.items() if "median" not in result]
        return {row: result["median"] for row, result in results.items() if "median" in result}

    def compare(self, title: str, ours: str, theirs: str, *works: Callable[[str, Server], Figures]) -> Figures:
        """Starts the servers together. Each works while the other stands still, and is then stopped. Gives Sublet's."""
        servers = {"sublet": self.rig.sublet(ours)}
        if self.args.peer:
            servers["peer"] = self.rig.start(self.args.peer.absolute(), f"{theirs} {PEER}")
        figures: dict[str, Figures] = {name: {} for name in servers}

        def turn(name: str, work: Callable[[str, Server], Figures]) -> int:
            found = work(name, servers[name].healthy())
            figures[name] |= found
            return len(found)

        for name in servers:
            self.rig.attempt(f"{title}: {name} starts", partial(turn, name, lambda *_: {}))
        # Writing would disturb the clock.
        for model in self.rig.writers:
            self.rig.files(model)
        for name, server in servers.items():
            self.rig.meter.reset()
            for work in works:
                self.rig.attempt(f"{title}: {name}, {work.__name__}", partial(turn, name, work))
            figures[name]["peak memory, MiB"] = self.rig.meter.peak_of(server.stop)
            self.rig.say(f"{name}: peak memory, MiB: {figures[name]['peak memory, MiB']}")
        return self.tabulate(title, figures)

    def tabulate(self, title: str, figures: dict[str, Figures]) -> Figures:
        own, peer = figures["sublet"], figures.get("peer", {})
        lines = [f"{title:38}{'Sublet':>11}{'peer':>11}  ratio"]
        for row in own | peer:
            values = "".join(f"{each[row]:11.1f}" if row in each else f"{'-':>11}" for each in (own, peer))
            lines.append(
                f"  {row:36}{values}" + (f"{own[row] / peer[row]:7.2f}" if row in own and peer.get(row) else "")
            )
        self.rig.results[title] = figures
        self.table += lines
        print(*lines, sep="\n", flush=True)
        return own

    def qwen_flags(self, slots: int, model: str = "qwen") -> tuple[str, str]:
        flags = f"{self.rig.files(model)} {self.qwen} -np {slots}"
        return f"{flags} {SUBLET}", f"{flags} -ub {self.args.peer_ub} -ctkd q4_0 -ctvd q4_0" + " -kvu" * (slots > 1)

    def short(self, name: str, server: Server) -> Figures:
        return self.bench(name, server, "decode,prompt,picture-1024,seen-picture", self.args.runs)

    def pictures(self, name: str, server: Server) -> Figures:
        """Files as people send them, which `sublet bench` does not make. The first of each kind is not counted."""

        def photo() -> Json:
            url = data_url(encode(new_image(4000, 3000), "JPEG", quality=90), "image/jpeg")
            return {"type": "image_url", "image_url": {"url": url}}

        kinds = {"1080p screenshot": lambda: picture_part(new_image(1920, 1080)), "12 MP JPEG": photo}
        figures, timings = {}, []
        for kind, make in kinds.items():
            replies = [server.chat([make(), text(letters(20))], 1) for _ in range(self.args.runs + 1)][1:]
            figures[f"{kind}, ms"] = median(reply["wall_ms"] for reply in replies)
            timings += [reply["timings"] for reply in replies if "lease_in_ms" in reply["timings"]]
        if timings:
            figures["lease in and out, ms"] = median(each["lease_in_ms"] + each["lease_out_ms"] for each in timings)
        self.rig.say(f"{name}: {figures}")
        return figures

    def samplers(self, name: str, server: Server) -> Figures:
        """Settings that need more than the best logits. The first reply of each kind is not counted."""
        kinds: dict[str, Json] = {
            "decode with top_p alone": {"temperature": 1, "top_k": 0, "top_p": 0.95, "min_p": 0},
            "decode with 5 logprobs": {"logprobs": True, "top_logprobs": 5},
        }
        figures, tokens = {}, 24 if self.rig.on_cpu else 300
        for kind, fields in kinds.items():
            replies = [server.chat(letters(20), tokens, **fields) for _ in range(self.args.runs + 1)][1:]
            figures[f"{kind}, tok/s"] = median(1e3 * it["usage"]["completion_tokens"] / it["wall_ms"] for it in replies)
        self.rig.say(f"{name}: {figures}")
        return figures

    def long(self, name: str, server: Server) -> Figures:
        depths = [self.sized(depth) for depth in DEPTHS]
        measures = ",".join([*(f"read-{depth},deep-greedy-{depth}" for depth in depths), f"unrelated-{depths[1]}"])
        if name != "sublet":
            return self.bench(name, server, measures, self.args.runs)
        plan = {"planned memory, MiB": server.plan()["total"]}
        return self.bench(name, server, f"{measures},late-picture-{depths[-1]}", self.args.runs) | plan

    def agents(self, name: str, server: Server) -> Figures:
        return self.bench(name, server, "agents", 1)

    def clients(self, name: str, server: Server) -> Figures:
        return self.bench(name, server, f"clients,beside-{self.sized(102400)}", self.args.runs)

    def one_slot(self) -> None:
        works = [self.short, self.pictures, self.samplers] * ("short" in self.args.parts)
        works += [self.long] * ("long" in self.args.parts)
        if "video" in self.args.parts:
            works = [Video(self.rig, self.args.runs).first_token, *works]
        figures = self.compare("Qwen, one slot", *self.qwen_flags(1), *works)
        peak, planned = figures["peak memory, MiB"], figures.get("planned memory, MiB", FREE_MIB)
        if "video" in self.args.parts and not self.rig.on_cpu and peak > planned + BEYOND_PLAN_MIB:
            raise AssertionError(f"Sublet has taken {peak} MiB, and planned {planned}")
        if peak > FREE_MIB:
            raise AssertionError(f"Sublet has taken {peak} MiB of {FREE_MIB}")

    def four(self) -> None:
        self.compare("Qwen, four slots", *self.qwen_flags(4), self.agents, self.clients)

    def qwen4(self) -> None:
        def speed(name: str, server: Server) -> Figures:
            depth = self.sized(DEPTHS[1])
            if name == "sublet" and not self.rig.on_cpu:
                qwen4.kernel_forms(server)
            return self.bench(
                name, server, f"decode,prompt,picture-1024,read-{depth},deep-greedy-{depth}", self.args.runs
            )

        self.compare("Qwen4", *self.qwen_flags(1, "qwen4"), speed)

    def million(self) -> Figures:
        """Qwen4's whole context in what a 24 GB card has free. The peer does not fit."""
        context, depth = self.sized(1 << 20), self.sized((1 << 20) - 8192)
        self.rig.meter.reset()
        server = self.rig.sublet(f"{self.qwen_flags(1, 'qwen4')[0]} -c {context} --memory-limit {FREE_MIB}")
        figures: Figures = {"tokens in host memory": qwen4.far_tokens(server)}
        if not self.rig.on_cpu:
            qwen4.kernel_forms(server)
        measures = f"decode,read-{depth},deep-greedy-{depth},late-picture-{depth}"
        figures |= self.bench("sublet", server, measures, self.args.runs)
        figures["peak memory, MiB"] = self.rig.meter.peak_of(server.stop)
        self.table += ["Qwen4, a million tokens", *(f"  {row:36}{value:11.1f}" for row, value in figures.items())]
        if figures["peak memory, MiB"] > FREE_MIB:
            raise AssertionError(f"Sublet has taken more than {FREE_MIB} MiB: {figures}")
        return figures

    def gemma(self) -> None:
        def speed(name: str, server: Server) -> Figures:
            return self.bench(name, server, "decode,prompt", self.args.runs)

        flags = f"{self.rig.files('gemma', vision=False)} -c {max(self.sized(32768), 4096)} -fa on -np 1 -ub 2048"
        self.compare("Gemma 4", flags, flags, speed)

    def starts(self) -> None:
        ours, theirs = self.qwen_flags(1)
        programs = {"sublet": (self.rig.sublet_path, ours)}
        if self.args.peer:
            programs["peer"] = self.args.peer.absolute(), f"{theirs} {PEER}"
        for model in self.rig.writers:
            self.rig.files(model)
        figures: dict[str, Figures] = {name: {} for name in programs}
        # Each look at the card's memory takes a lock of the driver, which a start needs too.
        interval, self.rig.meter.interval = self.rig.meter.interval, 1
        for name, (program, flags) in programs.items():
            starts = starting.Starts(self.rig, name, program, flags, figures[name])
            self.rig.attempt(f"{name} starts", partial(starts.to_health, self.args.runs))
            self.rig.attempt(f"{name} switches", partial(starts.switch, self.sized(DEPTHS[1])))
        self.rig.meter.interval = interval
        self.tabulate("Starting and switching", figures)

    def cold_start(self) -> None:
        starts = starting.Starts(self.rig, "sublet", self.rig.sublet_path, self.qwen_flags(1)[0], {})
        starts.from_cold_disk()
        self.tabulate("A cold disk", {"sublet": starts.figures})

    def disk_cache(self) -> Figures:
        for model in self.rig.writers:
            self.rig.files(model)
        figures = disk.measure(self.rig, self.qwen_flags(1)[0], self.sized(DEPTHS[1]), self.args.runs)
        self.table += ["The cache on disk", *(f"  {row:36}{value:11.1f}" for row, value in figures.items())]
        return figures

    def dense(self) -> Json:
        """The context that the plan finds with vision, beside that without."""
        flags = f"{CACHE} --memory-limit {DENSE_FREE_MIB} {self.rig.device_flags}"
        plans = {}
        for name, vision in ("text only", False), ("with vision", True):
            command = f"plan {self.rig.files('dense', vision)} {flags}"
            plans[name] = subprocess.check_output([self.rig.sublet_path, *command.split()], text=True, timeout=60)
        alone, seeing = (int(re.findall(r"Context +(\d+)", plan)[0]) for plan in plans.values())
        self.table.append(f"Dense 27B: a context of {seeing} with vision and {alone} without, {seeing / alone:.1%}")
        self.rig.say(self.table[-1])
        return plans

    def run(self) -> None:
        self.rig.write_models(dict.fromkeys(PARTS[part] for part in self.args.parts))
        steps: dict[str, Callable[[], object]] = {"short": self.one_slot, "long": self.one_slot, "four": self.four}
        steps |= {"gemma": self.gemma, "dense": self.dense}
        steps |= {part: partial(profiling.profile, self.rig, PARTS[part]) for part in ("profile", "profile-qwen4")}
        steps |= {"qwen4": self.qwen4, "million": self.million, "disk": self.disk_cache, "start": self.starts}
        steps |= {"cold": self.cold_start, "video": self.one_slot}
        for step, part in {steps[part]: part for part in self.args.parts}.items():
            self.rig.attempt(part, step)
            self.rig.stop_servers()
            (self.rig.out / "table.txt").write_text("\n".join(self.table))
        print(*self.table, sep="\n", flush=True)


def main() -> None:
    parser = argument_parser(__doc__, seconds=540)
    parser.add_argument(
        "parts", nargs="+", choices=PARTS, help="in this order; short, long and video share their servers"
    )
    parser.add_argument("--peer", type=Path, help="llama-server; without it Sublet is measured alone")
    parser.add_argument("--peer-ub", type=int, default=2048, help="its micro-batch for Qwen")
    parser.add_argument("--runs", type=int, default=3, help="of each measure but the agents and the reading")
    args = parser.parse_args()
    rig = Rig(args, "benchmark")
    rig.run(Benchmark(rig, args).run, args.seconds)


if __name__ == "__main__":
    main()
