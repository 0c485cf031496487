"""The cache on disk: how soon a stored conversation answers after a restart, and what writing it costs a reply."""

import os
import re
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import psutil

from gpu.card import MIB
from gpu.rig import Rig
from gpu.servers import Json, Server, letters
from harness.server import wait_until

LOG = {"SUBLET_LOG": "info,sublet_decoder::engine::archive=debug"}
# With one depth, two replies differ only by what runs beside them.
DEPTH = "--spec-draft-n-min 3"
STEP = re.compile(r"(?:INFO|DEBUG) \S+ (.* (?:(?:in|after) [\d.]+.?s|after the plan))$", re.MULTILINE)


def steps(server: Server) -> str:
    """Those of its log that have a time."""
    return "; ".join(STEP.findall(server.log.read_text(errors="replace")))


def expect_found(reply: Json) -> None:
    if reply["timings"]["prompt_n"] > reply["timings"]["cache_n"] / 4:
        raise AssertionError(f"the conversation was not found: {reply['timings']}")


def is_in_memory(folder: Path) -> bool:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    # Of several mounts on one folder, the last counts.
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype == "tmpfs"


def folder_on_disk(rig: Rig) -> tempfile.TemporaryDirectory[str]:
    """--work may be in memory, where nothing is ever cold."""
    return tempfile.TemporaryDirectory(prefix="sublet-", dir="/var/tmp" if is_in_memory(rig.work) else rig.work)


def mib(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.glob("*/records/*/*")) / MIB


def drop_from_page_cache(folder: Path) -> None:
    # Pages that have not been written yet would stay.
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def lost_to_writing(server: Server, folder: Path, history: list[Json], tokens: int, runs: int) -> dict[str, float]:
    """A reply waits for the one slot behind a turn of the long conversation. The folder has been emptied before that
    turn, so all of the conversation is to be written beside the reply."""

    def speed(tokens: int) -> float:
        return float(server.chat("Count.", tokens, ignore_eos=True)["timings"]["predicted_per_second"])

    def finish_writing() -> None:
        """The slot has the short conversation, and the writer erases that after all else."""
        server.post("/slots/0?action=erase", {})

    alone, beside, sizes = [], [], []
    # The first rounds of a process build their graphs.
    speed(tokens // 5)
    for _ in range(runs):
        finish_writing()
        alone.append(speed(tokens))
        finish_writing()
        shutil.rmtree(folder)
        with ThreadPoolExecutor() as clients:
            turn = clients.submit(server.chat, letters(200), 16, history)
            while not (turn.done() or server.get("/slots").json()[0]["is_processing"]):
                time.sleep(0.002)
            beside.append(speed(tokens))
            sizes.append(mib(folder))
            turn.result()
    return {
        "decode alone, tok/s": median(alone),
        "decode beside writing, tok/s": median(beside),
        "written during that reply, MiB": median(sizes),
        "decode speed lost to writing, %": 100 * (1 - median(beside) / median(alone)),
    }


def measure(rig: Rig, flags: str, length: int, runs: int) -> dict[str, float]:
    """`flags` give one slot."""
    with folder_on_disk(rig) as place:
        return measure_in(Path(place) / "cache", rig, flags, length, runs)


def measure_in(folder: Path, rig: Rig, flags: str, length: int, runs: int) -> dict[str, float]:
    flags = f"{flags} {DEPTH} --slot-save-path {folder}"
    with rig.sublet(flags, LOG) as server:
        first = server.chat(question := letters(length), 4)
        ended = time.monotonic()
        wait_until(lambda: "has taken" in server.log.read_text(errors="replace"), "the conversation is written", 30)
        figures = {"reading it, s": first["wall_ms"] / 1e3, "written after, s": time.monotonic() - ended}
    figures["stored, MiB"] = mib(folder)
    history = [{"role": "user", "content": question}, first["choices"][0]["message"]]

    def first_token(server: Server, source: str) -> None:
        reply = server.chat(letters(20), 1, history)
        figures[f"first token, {source}, ms"] = reply["wall_ms"]
        rig.say(figures, reply["timings"], steps(server))
        expect_found(reply)

    with rig.sublet(flags, LOG) as server:
        first_token(server, "page cache")
    drop_from_page_cache(folder)
    with rig.sublet(flags, LOG) as server:
        first_token(server, "in memory again" if is_in_memory(folder) else "cold disk")
        return figures | lost_to_writing(server, folder, history, 300 if rig.on_cpu else 1000, runs)
