"""Installs a wheel outside the checkout, and checks that it answers about images on the GPU without a CUDA toolkit."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import venv
from importlib.util import find_spec
from pathlib import Path

import psutil
import requests

from harness.server import free_ports, wait_until
from miniature import check

OURS = "libggml-base.", "libgomp."
NVIDIA = "libcudart.", "libcublas.", "libcublasLt.", "libnvrtc."
NO_KERNEL = "plain: no kernel serves"
TOOLKITS = "/usr/local/cuda", "/opt/cuda"


def install(wheel: Path, home: Path, offline: bool) -> Path:
    """Gives the new environment's site-packages."""
    venv.create(home, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", str(home / "bin/python"), "install", "--quiet", str(wheel)]
    subprocess.run(pip + ["--no-deps", "--no-index"] * offline, check=True)
    (site,) = home.glob("lib/python*/site-packages")
    if offline and (nvidia := find_spec("nvidia")):
        folders = map(Path, nvidia.submodule_search_locations or [])
        (site / "nvidia").symlink_to(max(folders, key=lambda folder: (folder / "cu13/lib").is_dir()))
    return site


def faults(url: str, pid: int, site: Path, on_gpu: bool) -> list[str]:
    cases = [case for case in check.CASES if "image_url" in json.dumps(case["request"])][:: 8 if on_gpu else 24]
    found = check.misses(url, 3, cases=cases)
    mapped = {Path(it.path) for child in psutil.Process(pid).children() for it in child.memory_maps()}
    sources = dict.fromkeys(OURS + ("libggml-cuda.",) * on_gpu, site / "sublet_server")
    sources |= dict.fromkeys(NVIDIA * on_gpu, site / "nvidia/cu13/lib")
    for name, folder in sources.items():
        paths = [path for path in mapped if path.name.startswith(name)]
        print(name, *paths)
        # An installer may have linked the files from its cache.
        if not paths or not set(paths) <= {path.resolve() for path in folder.glob(f"{name}*")}:
            found.append(f"{name}so is not the one in {folder}")
    # In a container, `compat` holds a driver.
    found += [f"{it} is a toolkit's" for it in mapped if str(it).startswith(TOOLKITS) and "compat" not in it.parts]
    if on_gpu:
        forms = requests.get(f"{url}/props", timeout=10).json()["forms"]
        print(f"{list(forms.values()).count('kernel')} of {len(forms)} operations run on a kernel")
        found += [f"{name} is {form}" for name, form in forms.items() if not form.startswith(("kernel", NO_KERNEL))]
        found += ["no kernel runs"] * ("kernel" not in forms.values())
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("--offline", action="store_true", help="take NVIDIA's wheels from this Python")
    parser.add_argument("--cpu", action="store_true", help="rehearse on the CPU")
    args, began = parser.parse_args(), time.monotonic()
    # Containers name the driver's folder there.
    driver = [it for it in os.environ.get("LD_LIBRARY_PATH", "").split(":") if Path(it, "libcuda.so.1").exists()]
    port, grpc_port = free_ports(2)
    url = f"http://127.0.0.1:{port}"
    flags = f"-c 4096 -t 1 --spec-draft-n-min 3 --spec-draft-n-max 3 --port {port} --grpc-port {grpc_port} --device"

    with tempfile.TemporaryDirectory() as home:
        site = install(args.wheel, Path(home), args.offline)
        command = [f"{home}/bin/sublet", *check.FLAGS, *flags.split(), "none" if args.cpu else "CUDA0"]
        card = {name: value for name, value in os.environ.items() if name == "CUDA_VISIBLE_DEVICES"}
        server = subprocess.Popen(command, cwd=home, env={"HOME": home, "LD_LIBRARY_PATH": ":".join(driver)} | card)

        def is_healthy() -> bool:
            if server.poll() is not None:
                sys.exit("MISSED: the server did not start")
            try:
                return requests.get(f"{url}/health", timeout=5).ok
            except requests.RequestException:
                return False

        try:
            wait_until(is_healthy, "the server is healthy", 120 if args.cpu else 60)
            found = faults(url, server.pid, site, not args.cpu)
        finally:
            server.terminate()
            server.wait()
    print(f"{'MISSED: ' + '; '.join(found) if found else 'Passed'}, after {time.monotonic() - began:.0f} s")
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
