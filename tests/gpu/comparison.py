"""Lets the servers take turns, and keeps their figures side by side."""

from collections.abc import Callable, Sequence
from functools import partial

from gpu.rig import Rig
from gpu.servers import Server

Figures = dict[str, float]
# What is asked of a server, which is "sublet" or "peer".
Work = Callable[[str, Server], Figures]


def record(rig: Rig, title: str, name: str) -> Figures:
    """A server's figures in a table. They are saved with each attempt's end."""
    figures: Figures = rig.results.setdefault("tables", {}).setdefault(title, {}).setdefault(name, {})
    return figures


def compare(rig: Rig, title: str, servers: dict[str, Server], works: Sequence[Work], peaks: bool = False) -> Figures:
    """Each works while the other stands still. The peer is spared what Sublet has failed at. Gives Sublet's figures."""

    def turn(name: str, work: Work) -> Figures:
        found = work(name, servers[name])
        record(rig, title, name).update(found)
        return found

    def start(name: str) -> None:
        servers[name].healthy()

    started = [name for name in servers if rig.attempt(f"{title}: {name} starts", partial(start, name))]
    if "sublet" not in started:
        raise RuntimeError("Sublet has not started")
    with rig.models.paused():
        for name in started:
            rig.meter.reset()
            works = [it for it in works if rig.attempt(f"{title}: {name}, {it.__name__}", partial(turn, name, it))]
            if peaks:
                record(rig, title, name)["peak memory, MiB"] = rig.meter.peak_of(servers[name].stop)
    return record(rig, title, "sublet")


def table(title: str, figures: dict[str, Figures]) -> str:
    own, peer = figures.get("sublet", {}), figures.get("peer", {})
    lines = [f"{title:42}{'Sublet':>11}{'peer':>11}  ratio"]
    for row in own | peer:
        values = "".join(f"{each[row]:11.1f}" if row in each else f"{'-':>11}" for each in (own, peer))
        lines.append(f"  {row:40}{values}" + (f"{own[row] / peer[row]:7.2f}" if row in own and peer.get(row) else ""))
    return "\n".join(lines)
