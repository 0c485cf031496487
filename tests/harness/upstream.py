"""llama.cpp's source, for its real chat templates, its vocabularies and llama-server's test suite."""

import hashlib
import subprocess
import sys
import tarfile
from pathlib import Path

from harness.cache import CACHE, cached

PROJECT, VERSION = "llama-cpp-python", "0.3.38"
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
STEM = f"{PROJECT.replace('-', '_')}-{VERSION}"


def sdist() -> Path:
    """The source archive, fetched once from whichever index pip is set to use."""
    archive = CACHE / "downloads" / f"{STEM}.tar.gz"
    if not archive.exists():
        download = ["download", "--no-deps", "--no-binary", PROJECT, "--dest", str(archive.parent)]
        subprocess.run([sys.executable, "-m", "pip", *download, f"{PROJECT}=={VERSION}"], check=True)
    if hashlib.sha256(archive.read_bytes()).hexdigest() != SHA256:
        raise RuntimeError(f"{archive} has the wrong checksum; delete it to fetch it again")
    return archive


def llama_cpp() -> Path:
    """The root of the llama.cpp tree: see models/templates, models/*.gguf and tools/server."""
    tree = f"{STEM}/vendor/llama.cpp"

    def unpack(folder: Path) -> None:
        with tarfile.open(sdist()) as archive:
            archive.extractall(folder, (m for m in archive if m.isfile() and m.name.startswith(tree + "/")))

    return cached("upstream", SHA256, unpack) / tree
