"""Sums a kernel trace by kernel, for each stretch of time that the benchmark has named."""

import re
from collections import defaultdict
from pathlib import Path


def short_name(mangled: str) -> str:
    """The function's name and the start of its template arguments, which tell the tensor types."""
    found = re.match(r"_ZN?L?(\d+)", mangled)
    if not found:
        return mangled[:48]
    end = found.end() + int(found[1])
    return mangled[found.end() : end] + "<" + ",".join(re.findall(r"(?:type|Li|Lb)(\d+)E", mangled[end:])[:3]) + ">"


def read(folder: Path) -> list[tuple[int, int, str, str]]:
    rows = (line.split() for path in folder.glob("*.trace") for line in path.read_text().splitlines())
    return sorted((int(row[0]), int(row[1]), short_name(row[2]), row[3]) for row in rows if len(row) == 4)


def summary(trace: list[tuple[int, int, str, str]], name: str, start: int, end: int, per: float) -> str:
    """Times are divided by `per`. A kernel that starts before the last has ended is charged only its own part."""
    totals: dict[str, list[float]] = defaultdict(lambda: [0, 0])
    busy_until = start
    for began, ended, kernel, _ in (row for row in trace if start <= row[0] < end):
        totals[kernel][0] += 1
        totals[kernel][1] += max(0, ended - max(began, busy_until))
        gap = "(idle, gaps over 20 us)" if began - busy_until > 20_000 else "(idle, short gaps)"
        totals[gap][0] += began > busy_until
        totals[gap][1] += max(0, began - busy_until)
        busy_until = max(busy_until, ended)
    lines = [f"== {name}: {(end - start) / per / 1e6:.2f} ms"]
    for kernel, (count, time) in sorted(totals.items(), key=lambda item: -item[1][1])[:32]:
        lines.append(f"{time / per / 1e6:9.3f} ms {count / per:7.1f} x  {kernel}")
    return "\n".join(lines)
