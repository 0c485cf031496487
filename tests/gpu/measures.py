"""What the benchmark asks of one server, by the client's clock."""

import json
import subprocess
import tempfile
from itertools import pairwise
from statistics import median

from gpu.comparison import Figures
from gpu.rig import Rig
from gpu.servers import Json, Server, letters, new_image, text
from harness.chat import picture_part
from harness.pictures import data_url, encode

# Over these the synthetic models' drafts are right as often as in the long run.
REPLY_TOKENS = 400
DEEP, DEEPEST, BESIDE = 131072, 245760, 102400
TURN_TOKENS = 500
# In tokens a second. A server that is silent for half a minute longer than this explains has hung.
SLOWEST_PREFILL = 2000
# On the CPU a measure gets no further run once it has taken this long.
ENOUGH_SECONDS = 5


class Measures:
    """Each has a warm-up that is not counted. Those that take seconds have one run less than the others."""

    def __init__(self, rig: Rig, runs: int) -> None:
        self.rig, self.runs, self.fewer = rig, runs, max(1, runs - 1)
        self.tokens = 24 if rig.on_cpu else REPLY_TOKENS

    def rows(self, name: str, server: Server, measures: str, runs: int, longest: int) -> dict[str, Json]:
        """What `sublet bench` has measured. Each figure is printed as it comes."""
        sizes = f"--tokens {self.tokens} --prompt-tokens {self.rig.sized(8192)} --system-tokens {self.rig.sized(24000)}"
        flags = f"--json --only {measures} --runs {runs} {sizes} --timeout {30 + longest // SLOWEST_PREFILL}"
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
        return {row: result for row, result in results.items() if "median" in result}

    def bench(self, name: str, server: Server, measures: str, runs: int, longest: int = 8192) -> Figures:
        return medians(self.rows(name, server, measures, runs, longest))

    def decode(self, name: str, server: Server) -> Figures:
        return self.bench(name, server, "decode-greedy", self.fewer)

    def decode_and_prompt(self, name: str, server: Server) -> Figures:
        return self.bench(name, server, "decode-greedy,prompt", self.fewer)

    def short(self, name: str, server: Server) -> Figures:
        return self.bench(name, server, "decode-greedy,prompt,picture-1024,seen-picture", self.runs)

    def pictures(self, name: str, server: Server) -> Figures:
        """Files as people send them, which `sublet bench` does not make."""

        def screenshot() -> Json:
            return picture_part(new_image(1920, 1080))

        def photo() -> Json:
            url = data_url(encode(new_image(4000, 3000), "JPEG", quality=90), "image/jpeg")
            return {"type": "image_url", "image_url": {"url": url}}

        figures, timings = {}, []
        for kind, make, runs in ("1080p screenshot", screenshot, self.runs), ("12 MP JPEG", photo, self.fewer):
            replies = [server.chat([make(), text(letters(20))], 1) for _ in range(runs + 1)][1:]
            figures[f"{kind}, ms"] = median(reply["wall_ms"] for reply in replies)
            timings += [reply["timings"] for reply in replies if "lease_in_ms" in reply["timings"]]
        if timings:
            figures["lease in and out, ms"] = median(each["lease_in_ms"] + each["lease_out_ms"] for each in timings)
        return figures

    def samplers(self, _: str, server: Server) -> Figures:
        """Settings that need more than the best logits."""
        kinds: dict[str, Json] = {
            "decode with top_p alone": {"temperature": 1, "top_k": 0, "top_p": 0.95, "min_p": 0},
            "decode with 5 logprobs": {"logprobs": True, "top_logprobs": 5},
        }
        figures = {}
        for kind, fields in kinds.items():
            lengths = [self.tokens // 8, *[self.tokens] * self.fewer]
            figures[f"{kind}, tok/s"] = median([server.speed(letters(20), it, **fields) for it in lengths][1:])
        return figures

    def long(self, name: str, server: Server) -> Figures:
        """One conversation is read once. `read` sums the waits, so a short turn's is the difference of two."""
        deep, deepest = self.rig.sized(DEEP), self.rig.sized(DEEPEST)
        turns = [deep + TURN_TOKENS * turn for turn in range(1, self.fewer + 2)]
        measures = [f"read-{depth}" for depth in (deep, *turns, deepest)]
        measures += [f"deep-greedy-{deep}", f"unrelated-{deep}", f"deep-greedy-{deepest}"]
        measures += [f"late-picture-{deepest}"] * (name == "sublet")
        plan = {"planned memory, MiB": server.plan()["total"]} if name == "sublet" else {}
        rows = self.rows(name, server, ",".join(measures), self.fewer, DEEPEST)
        sums = [rows.pop(row) for depth in turns if (row := f"read-{depth}, ms") in rows]
        figures = medians(rows) | plan
        if len(sums) > 1:
            read = [each["prompt_tokens"] - (each["cached_tokens"] or 0) for each in sums]
            figures[f"turn-{deep}, ms"] = median(b["median"] - a["median"] for a, b in pairwise(sums))
            figures[f"turn-{deep}, tokens read"] = median(b - a for a, b in pairwise(read))
        return figures

    def deep(self, name: str, server: Server, depth: int = DEEP) -> Figures:
        """Decoding before and after a long prompt. Sublet then takes the largest image, for its peak."""
        sized = self.rig.sized(depth)
        measures = f"decode-greedy,read-{sized},deep-greedy-{sized}" + f",late-picture-{sized}" * (name == "sublet")
        return self.bench(name, server, measures, self.fewer, depth)

    def agents(self, name: str, server: Server) -> Figures:
        return self.bench(name, server, "agents", 1, 4 * 24000)

    def clients(self, name: str, server: Server) -> Figures:
        return self.bench(name, server, f"clients,beside-{self.rig.sized(BESIDE)}", self.fewer, BESIDE)

    def on_cores(self, _: str, server: Server) -> Figures:
        """The calibration and the warm-up of `sublet bench` would take longer than the measures."""
        server.chat(letters(64), 8)
        speeds, waits, tokens = list[float](), list[float](), self.tokens // 3
        while len(speeds) < self.runs and sum(tokens / speed for speed in speeds) < ENOUGH_SECONDS:
            speeds.append(server.speed(letters(20), tokens))
        while len(waits) < self.runs and sum(waits) < 1e3 * ENOUGH_SECONDS:
            waits.append(server.chat(letters(self.rig.sized(1024)), 1)["wall_ms"])
        return {"decode-greedy, tok/s": median(speeds), "prompt, ms": median(waits)}


def medians(rows: dict[str, Json]) -> Figures:
    figures = {row: result["median"] for row, result in rows.items()}
    if accepted := rows.get("decode-greedy, tok/s", {}).get("draft_acceptance"):
        figures["drafts accepted, %"] = 100 * accepted["median"]
    return figures
