"""The wheel's `sublet` command: it becomes the binary beside it, with NVIDIA's wheels first on the library path."""

import os
import signal
import sys
from importlib.util import find_spec
from pathlib import Path


def main() -> None:
    nvidia = find_spec("nvidia")
    folders = [f"{root}/cu13/lib" for root in (nvidia and nvidia.submodule_search_locations) or []]
    # The loader takes an empty entry for the working directory.
    if path := ":".join(filter(None, [*folders, os.environ.get("LD_LIBRARY_PATH")])):
        os.environ["LD_LIBRARY_PATH"] = path
    # Python ignores these, and the binary would inherit that.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    binary = str(Path(__file__).with_name("sublet"))
    os.execv(binary, [binary, *sys.argv[1:]])
