"""The device, seen from outside the servers: its name, and its memory in use."""

import ctypes
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil

MIB = 1 << 20


def describe() -> str:
    fields = "name,driver_version,pcie.link.gen.max,pcie.link.width.current,enforced.power.limit"
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    name, driver, generation, lanes, power = subprocess.check_output(command, text=True).strip().split(", ")
    return f"{name}, driver {driver}, PCIe {generation} x{lanes}, at most {power}"


def free_mib() -> int:
    command = ["nvidia-smi", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(command, text=True))


def succeed(status: int) -> None:
    if status != 0:
        raise RuntimeError(f"the NVIDIA driver answered {status}")


def vram_reader() -> Callable[[], int]:
    nvml, device = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
    succeed(nvml.nvmlInit_v2())
    succeed(nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(device)))

    def read() -> int:
        memory = (ctypes.c_ulonglong * 3)()
        succeed(nvml.nvmlDeviceGetMemoryInfo(device, memory))
        return int(memory[2]) // MIB

    return read


def ram_of_children() -> int:
    total = 0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            total += child.memory_full_info().pss
    return total // MIB


class Meter:
    """Watches the card's memory, or in a rehearsal the RAM of our servers. Figures are in MiB."""

    def __init__(self, on_cpu: bool) -> None:
        self.now, self.interval = (ram_of_children, 0.5) if on_cpu else (vram_reader(), 0.005)
        self.peak = 0
        threading.Thread(target=self.watch, daemon=True).start()

    def watch(self) -> None:
        while True:
            used = self.now()
            self.peak = max(self.peak, used)
            time.sleep(self.interval)

    @contextmanager
    def resting(self) -> Iterator[None]:
        """Each look at the card's memory takes a lock of the driver, which a start needs too."""
        interval, self.interval = self.interval, 1
        try:
            yield
        finally:
            self.interval = interval

    def reset(self) -> None:
        self.peak = self.now()

    def peak_of(self, stop: Callable[[], object]) -> int:
        """The most that a server has held since the reset, while all others stood still. `stop` ends it."""
        peak = max(self.peak, self.now())
        stop()
        # The driver takes a moment to free a dead process's memory.
        levels = [self.now()]
        while len(levels) < 4 or levels[-4] - levels[-1] > 8:
            time.sleep(0.15)
            levels.append(self.now())
        return peak - levels[-1]
