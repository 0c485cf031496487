"""The cache on disk: how soon a stored conversation answers after a restart, and what writing it costs a reply."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from gpu.card import MIB
from gpu.rig import Rig
from gpu.servers import Json, Server, letters
from harness.server import wait_until

LOG = {"SUBLET_LOG": "info,sublet_decoder::engine::archive=debug"}
# With one depth, two replies differ only by what runs beside them.
DEPTH = "--spec-draft-n-min 3"
PATIENCE = 60


def files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def mib(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.glob("*/records/*/*")) / MIB


def drop_from_page_cache(folder: Path) -> None:
    for path in files(folder):
        with path.open("rb") as file:
            # Pages that have not been written yet would stay.
            os.fdatasync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def written(server: Server) -> int:
    return server.log.read_text(errors="replace").count("has taken")


def wait_for_writes(server: Server, count: int) -> None:
    wait_until(lambda: written(server) >= count, "the conversation is written", PATIENCE)


def lost_to_writing(server: Server, folder: Path, history: list[Json], tokens: int, runs: int) -> dict[str, float]:
    """A reply waits for the one slot behind a turn of the long conversation. If the folder has been emptied before that
    turn, all of the conversation is written beside the reply."""

    def speed() -> float:
        return float(server.chat("Count.", tokens, ignore_eos=True)["timings"]["predicted_per_second"])

    alone, beside, sizes = [], [], []
    for _ in range(runs):
        count = written(server)
        alone.append(speed())
        wait_for_writes(server, count + 1)
        shutil.rmtree(folder)
        with ThreadPoolExecutor() as clients:
            turn = clients.submit(server.chat, letters(200), 64, history)
            while not (turn.done() or server.get("/slots").json()[0]["is_processing"]):
                time.sleep(0.002)
            beside.append(speed())
            sizes.append(mib(folder))
            turn.result()
        wait_for_writes(server, count + 3)
    return {
        "decode alone, tok/s": median(alone),
        "decode beside writing, tok/s": median(beside),
        "written during that reply, MiB": median(sizes),
        "decode speed lost to writing, %": 100 * (1 - median(beside) / median(alone)),
    }


def measure(rig: Rig, flags: str, length: int, runs: int) -> dict[str, float]:
    """`flags` give one slot."""
    folder = rig.work / "disk-cache"
    shutil.rmtree(folder, ignore_errors=True)
    flags = f"{flags} {DEPTH} --slot-save-path {folder}"
    with rig.sublet(flags, LOG) as server:
        first = server.chat(question := letters(length), 16)
        ended = time.monotonic()
        wait_for_writes(server, 1)
        figures = {"reading it, s": first["wall_ms"] / 1e3, "written after, s": time.monotonic() - ended}
    figures["stored, MiB"] = mib(folder)
    history = [{"role": "user", "content": question}, first["choices"][0]["message"]]

    def first_token(server: Server) -> float:
        reply = server.chat(letters(20), 1, history)
        if reply["timings"]["cache_n"] < length:
            raise AssertionError(f"the conversation was not found: {reply['timings']}")
        return float(reply["wall_ms"])

    with rig.sublet(flags, LOG) as server:
        figures["first token, page cache, ms"] = first_token(server)
    drop_from_page_cache(folder)
    with rig.sublet(flags, LOG) as server:
        figures["first token, cold disk, ms"] = first_token(server)
        rig.say(figures)
        figures |= lost_to_writing(server, folder, history, 400 if rig.on_cpu else 2000, runs)
    shutil.rmtree(folder)
    return figures
