"""The GPU, seen from outside the servers: its memory in use, and a neighbour that takes most of it."""

import ctypes
import multiprocessing
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.synchronize import Event

MIB = 1 << 20


def describe() -> str:
    fields = "name,driver_version,pcie.link.gen.max,pcie.link.width.current"
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    name, driver, generation, lanes = subprocess.check_output(command, text=True).strip().split(", ")
    return f"{name}, driver {driver}, PCIe {generation} x{lanes}"


def succeed(status: int) -> None:
    if status != 0:
        raise RuntimeError(f"the NVIDIA driver answered {status}")


class Meter:
    """Reads the card's memory every 5 ms. Figures are in MiB, above what was in use when it was made."""

    def __init__(self) -> None:
        self.nvml = ctypes.CDLL("libnvidia-ml.so.1")
        self.device = ctypes.c_void_p()
        succeed(self.nvml.nvmlInit_v2())
        succeed(self.nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(self.device)))
        self.baseline = 0
        self.baseline = self.now()
        self.peak = 0
        threading.Thread(target=self.watch, daemon=True).start()

    def now(self) -> int:
        memory = (ctypes.c_ulonglong * 3)()
        succeed(self.nvml.nvmlDeviceGetMemoryInfo(self.device, memory))
        return int(memory[2]) // MIB - self.baseline

    def watch(self) -> None:
        while True:
            self.peak = max(self.peak, self.now())
            time.sleep(0.005)

    def wait_until_empty(self) -> None:
        """Waits for a stopped server's memory to come back, and starts a new peak."""
        deadline = time.monotonic() + 30
        while self.now() > 8:
            if time.monotonic() > deadline:
                raise TimeoutError(f"{self.now()} MiB are still in use")
            time.sleep(0.05)
        self.peak = 0


def hold(free_mib: int, held: Event) -> None:
    cuda = ctypes.CDLL("libcuda.so.1")
    context, block, free, total = ctypes.c_void_p(), ctypes.c_uint64(), ctypes.c_size_t(), ctypes.c_size_t()
    succeed(cuda.cuInit(0))
    succeed(cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))
    succeed(cuda.cuCtxSetCurrent(context))
    succeed(cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)))
    succeed(cuda.cuMemAlloc_v2(ctypes.byref(block), ctypes.c_size_t(free.value - free_mib * MIB)))
    held.set()
    threading.Event().wait()


@contextmanager
def only_free(free_mib: int) -> Iterator[None]:
    """Lets another process hold all but `free_mib` of the card, with a plain allocation."""
    spawn = multiprocessing.get_context("spawn")
    held = spawn.Event()
    neighbour = spawn.Process(target=hold, args=(free_mib, held), daemon=True)
    neighbour.start()
    try:
        if not held.wait(60):
            raise RuntimeError(f"could not leave just {free_mib} MiB free")
        yield
    finally:
        neighbour.kill()
        neighbour.join()
