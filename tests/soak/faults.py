"""Kills and freezes of the server's own processes, and what each may cost its clients."""

import random
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from harness import Server

# The share of the run in which each service may be ended. The rest shows whether one process's memory stays flat.
MORTAL_UNTIL = {"gateway": 0.3, "decoder": 0.3, "encoder": 0.6}
# The launcher's wait before a restart doubles until a service has been healthy for a minute.
DEATHS_IN_A_ROW, STEADY = 4, 75
LONGEST_PAUSE = 0.4


class Leases:
    """Follows the encoder's log."""

    def __init__(self, server: Server) -> None:
        self.log, self.rest = server.log_path.open("rb"), b""
        self.granted, self.held = 0, False

    def read(self) -> "Leases":
        *lines, self.rest = (self.rest + self.log.read()).split(b"\n")
        for line in lines:
            if b"holding the arena" in line:
                self.granted, self.held = self.granted + 1, True
            elif b"released the arena" in line or b"starting it again" in line:
                self.held = False
        return self


@dataclass(frozen=True)
class Fault:
    """`kind` is killed, frozen (until the server ends it) or paused (for less than any deadline)."""

    service: str
    kind: str
    under_lease: bool

    @property
    def is_fatal(self) -> bool:
        return self.kind != "paused"

    @property
    def excuses_failures(self) -> bool:
        """One death of the encoder costs only a retry."""
        return self.is_fatal and self.service != "encoder"

    def __str__(self) -> str:
        return f"{self.service} {self.kind}" + " under a lease" * self.under_lease


class Saboteur:
    def __init__(self, server: Server, leases: Leases, rng: random.Random) -> None:
        self.server, self.leases, self.rng = server, leases, rng
        self.deaths: Counter[str] = Counter()
        self.last_death: dict[str, float] = {}

    def choose(self, progress: float) -> tuple[str, str]:
        """The services that may still die come first, the one that has died least before the others."""
        for service, when in self.last_death.items():
            if time.monotonic() - when > STEADY:
                self.deaths[service] = 0
        mortal = [s for s, until in MORTAL_UNTIL.items() if progress < until and self.deaths[s] < DEATHS_IN_A_ROW]
        if not mortal:
            return self.rng.choice(list(MORTAL_UNTIL)), "paused"
        service = min(mortal, key=lambda service: self.deaths[service])
        self.deaths[service] += 1
        self.last_death[service] = time.monotonic()
        return service, self.rng.choice(["killed", "killed", "frozen"])

    def strike(self, progress: float, busy: Callable[[], bool]) -> Fault:
        service, kind = self.choose(progress)
        process = self.server.services()[service]
        time.sleep(self.rng.random() * 0.15)
        stop(process)
        if service != "gateway" and self.rng.random() < 0.7:
            # A lease of the tiny model lasts about a millisecond, so it is caught by stopping and looking.
            while not self.leases.read().held and busy():
                process.resume()
                time.sleep(0.0005)
                stop(process)
        fault = Fault(service, kind, service != "gateway" and self.leases.read().held)
        if kind == "killed":
            process.kill()
        elif kind == "paused":
            time.sleep(self.rng.random() * LONGEST_PAUSE)
            process.resume()
        return fault


def stop(process: psutil.Process) -> None:
    process.suspend()
    while process.status() != psutil.STATUS_STOPPED:
        time.sleep(0.0002)
