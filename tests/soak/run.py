"""Runs the waves, and judges them."""

import random
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import psutil

from harness import Server, models, wait_until
from harness.usage import MIB, Usage, before_and_after
from soak.clients import Outcome, Turn, conversation, play
from soak.faults import Fault, Leases, Saboteur

CLIENTS = 16
SIZES = ("-c", "4096", "-ub", "64", "-t", "1", "--image-min-tokens", "1", "--image-max-tokens", "16")
# Caches that fill within the first waves, so that growth after those is a leak.
CACHES = ("--cache-ram", "4", "--image-cache", "1")
# The decoder keeps a graph for each shape of pass, and a depth that is seldom chosen would add some late in the run.
DRAFTS = ("--spec-draft-n-min", "1", "--spec-draft-n-max", "2")
DEADLINES = ("--lease-timeout", "3", "--health-timeout", "4")
QUIET = ("-np", "1", "--mmproj-mode", "resident", "--spec-type", "none", "--cache-ram", "0")
ALLOWED_GROWTH = 8 * MIB
FEWEST_SAMPLES = 4
# The decoder's cache of graphs, and its heap, fill over dozens of waves. A shorter run judges only descriptors.
LEASES_TO_JUDGE_MEMORY = 5000
LEASES_A_WAVE = 30


@dataclass
class Report:
    seconds: float = 0
    leases: int = 0
    drafted: int = 0
    requests: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    levels: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"{self.seconds:.0f} s, {self.leases} leases, {self.drafted} drafted tokens"]
        lines += [f"requests {kind}: {count}" for kind, count in sorted(self.requests.items())]
        lines += [f"{fault}: {count}" for fault, count in sorted(self.faults.items())]
        return "\n".join([*lines, *self.levels, *(f"PROBLEM: {problem}" for problem in self.problems)])


class Soak:
    def __init__(self, server: Server, quiet: Server, seed: int) -> None:
        self.server, self.quiet, self.rng = server, quiet, random.Random(seed)
        self.leases = Leases(server)
        self.saboteur = Saboteur(server, self.leases, random.Random(seed + 1))
        self.report = Report()
        self.samples: defaultdict[psutil.Process, list[Usage]] = defaultdict(list)

    def processes(self) -> dict[str, psutil.Process]:
        return {"launcher": psutil.Process(self.server.process.pid)} | self.server.services()

    def wave(self, progress: float) -> None:
        """Every client holds one conversation, all at once, and one fault strikes meanwhile."""
        scripts = [conversation(self.rng, self.quiet) for _ in range(CLIENTS)]
        before = self.processes()

        def converse(turns: list[Turn]) -> list[Outcome]:
            return [play(self.server, turn) for turn in turns]

        with ThreadPoolExecutor(CLIENTS) as clients:
            running = [clients.submit(converse, turns) for turns in scripts]
            fault = self.saboteur.strike(progress, lambda: not all(client.done() for client in running))
        self.judge(fault, [outcome for client in running for outcome in client.result()])
        if fault.is_fatal:
            wait_until(lambda: not before[fault.service].is_running(), f"the {fault.service} has gone")
        self.server.wait_healthy()
        for name, process in self.processes().items():
            if process != before[name] and not (fault.is_fatal and name == fault.service):
                self.report.problems.append(f"the {name} was replaced, with the {fault}")
            self.samples[process].append(Usage.of(process))

    def judge(self, fault: Fault, outcomes: list[Outcome]) -> None:
        self.report.faults[str(fault)] += 1
        for outcome in outcomes:
            self.report.requests[outcome.kind] += 1
            self.report.drafted += outcome.drafted
            if outcome.kind == "wrong" or (outcome.kind == "failed" and not fault.excuses_failures):
                self.report.problems.append(f"a request {outcome.kind}, with the {fault}: {outcome.detail}")

    def judge_levels(self, judges_memory: bool) -> None:
        for name, process in self.processes().items():
            if len(samples := self.samples[process]) < FEWEST_SAMPLES:
                self.report.problems.append(f"the last {name} saw only {len(samples)} waves: the run is too short")
                continue
            early, late = before_and_after(samples)
            level = f"{name} over {len(samples)} waves: {early}, then {late}"
            self.report.levels.append(level)
            if judges_memory:
                eighths = samples[:: max(1, len(samples) // 8)]
                self.report.levels.append("  MiB: " + " ".join(f"{usage.memory / MIB:.0f}" for usage in eighths))
            grew = judges_memory and late.memory > early.memory + ALLOWED_GROWTH
            # The launcher's probe may be under way, with a connection open at both ends.
            if grew or late.descriptors > early.descriptors + 2:
                self.report.problems.append(f"not flat: {level}")


def soak(leases: int, seconds: float, seed: int) -> Report:
    """Spreads at least `leases` leases over `seconds`. A slower machine takes longer, for a bounded number of waves."""
    flags = (*models.tiny().flags, *SIZES, *CACHES)
    with (
        Server(*flags, *QUIET, env={"SUBLET_POISON_ARENA": "0"}) as quiet,
        Server(*flags, "-np", "4", *DRAFTS, *DEADLINES, env={"SUBLET_LOG": "info,sublet_encoder=debug"}) as server,
    ):
        run, began = Soak(server, quiet, seed), time.monotonic()
        for _ in range(10 * leases // LEASES_A_WAVE):
            progress = run.leases.read().granted / leases
            time.sleep(max(0, began + min(progress, 1) * seconds - time.monotonic()))
            if progress >= 1 or run.report.problems:
                break
            run.wave(progress)
        report = run.report
        report.seconds, report.leases = time.monotonic() - began, run.leases.read().granted
        if report.leases < leases:
            report.problems.append(f"the run ended after {report.leases} of {leases} leases")
        run.judge_levels(judges_memory=leases >= LEASES_TO_JUDGE_MEMORY)
        if report.problems:
            print(*[line for line in server.log.splitlines() if "DEBUG" not in line][-30:], sep="\n")
        return report
