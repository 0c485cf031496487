"""Sums a kernel trace by kernel, for each stretch of time that the benchmark has named."""

import re
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple


class Kernel(NamedTuple):
    """Or a copy. Those of one CUDA graph have one launch."""

    start: int
    end: int
    name: str
    grid: str
    launch: str


class Stretch(NamedTuple):
    """Its figures are divided by `per`."""

    name: str
    start: int
    end: int
    per: float

    @property
    def milliseconds(self) -> float:
        return (self.end - self.start) / self.per / 1e6

    def within(self, trace: list[Kernel]) -> list[Kernel]:
        return [kernel for kernel in trace if self.start <= kernel.start < self.end]


@cache
def short_name(mangled: str) -> str:
    """The function's name and the start of its template arguments, which tell the tensor types."""
    found = re.match(r"_ZN?L?(\d+)", mangled)
    if not found:
        return mangled[:48]
    end = found.end() + int(found[1])
    return mangled[found.end() : end] + "<" + ",".join(re.findall(r"(?:type|Li|Lb)(\d+)E", mangled[end:])[:3]) + ">"


def read(folder: Path) -> list[Kernel]:
    rows = (line.split() for path in folder.glob("*.trace") for line in path.read_text().splitlines())
    return sorted(Kernel(int(row[0]), int(row[1]), short_name(row[2]), *row[3:]) for row in rows if len(row) == 5)


def counts(trace: list[Kernel], stretch: Stretch) -> dict[str, float]:
    own = stretch.within(trace)
    copies = sum(kernel.name.startswith("copy_kind") for kernel in own)
    totals = {"kernels": len(own) - copies, "copies": copies, "launches by the host": len({it.launch for it in own})}
    return {"time, ms": stretch.milliseconds} | {name: total / stretch.per for name, total in totals.items()}


def summary(trace: list[Kernel], stretch: Stretch) -> str:
    """A kernel that starts before the last has ended is charged only its own part."""
    totals: dict[str, list[float]] = defaultdict(lambda: [0, 0])
    busy_until = stretch.start
    for began, ended, kernel, *_ in stretch.within(trace):
        totals[kernel][0] += 1
        totals[kernel][1] += max(0, ended - max(began, busy_until))
        gap = "(idle, gaps over 20 us)" if began - busy_until > 20_000 else "(idle, short gaps)"
        totals[gap][0] += began > busy_until
        totals[gap][1] += max(0, began - busy_until)
        busy_until = max(busy_until, ended)
    lines = ["; ".join([f"== {stretch.name}", *(f"{name}: {it:.2f}" for name, it in counts(trace, stretch).items())])]
    for kernel, (count, time) in sorted(totals.items(), key=lambda item: -item[1][1])[:32]:
        lines.append(f"{time / stretch.per / 1e6:9.3f} ms {count / stretch.per:7.1f} x  {kernel}")
    return "\n".join(lines)
