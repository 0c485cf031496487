"""Files that are slow to make, kept in the checkout's ignored .cache folder."""

import fcntl
import shutil
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CACHE = ROOT / ".cache"


def cached(name: str, recipe: str, make: Callable[[Path], object]) -> Path:
    """The folder `name`, filled by `make` unless it was last made from the same `recipe`."""
    folder = CACHE / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    stamp = folder / "recipe"
    with open(folder.with_name(folder.name + ".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (stamp.exists() and stamp.read_text() == recipe):
            fresh = folder.with_name(folder.name + ".new")
            shutil.rmtree(fresh, ignore_errors=True)
            fresh.mkdir()
            make(fresh)
            (fresh / stamp.name).write_text(recipe)
            shutil.rmtree(folder, ignore_errors=True)
            fresh.rename(folder)
    return folder
