"""What processes hold, and whether it levels off."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

MIB = 1 << 20


@dataclass(frozen=True)
class Usage:
    """`memory` is resident plus swapped, in bytes."""

    memory: float
    descriptors: float

    @classmethod
    def of(cls, process: psutil.Process) -> "Usage":
        return cls(status_bytes(process, "VmRSS") + status_bytes(process, "VmSwap"), process.num_fds())

    @classmethod
    def median(cls, samples: Sequence["Usage"]) -> "Usage":
        return cls(statistics.median(s.memory for s in samples), statistics.median(s.descriptors for s in samples))

    def __str__(self) -> str:
        return f"{self.memory / MIB:.1f} MiB and {self.descriptors:.0f} descriptors"


def status_bytes(process: psutil.Process, name: str) -> int:
    """A size from /proc/PID/status, such as VmHWM."""
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
    return int(fields[name].split()[0]) << 10


def before_and_after(samples: Sequence[Usage]) -> tuple[Usage, Usage]:
    """The medians of the second quarter and of the last. In the first, caches fill."""
    quarter = len(samples) // 4
    return Usage.median(samples[quarter : 2 * quarter]), Usage.median(samples[-quarter:])
