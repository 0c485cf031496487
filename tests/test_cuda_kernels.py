"""Sublet's CUDA kernels compile for each supported card, with the compiler that a server uses at start."""

import ctypes
import re
from importlib.metadata import distribution

import pytest

from harness.cache import ROOT

CRATE = ROOT / "shared/llama-sys"
LIBRARIES = distribution("nvidia-cuda-nvrtc-cu12").locate_file("nvidia/cuda_nvrtc/lib")
CARDS = {"RTX 3090": 86, "RTX 4090": 89, "H100": 90, "RTX 5090": 120}


def kernel_source():
    files = re.findall(r'include_str!\("(.+)"\)', (CRATE / "src/lib.rs").read_text())
    return b"".join((CRATE / "src" / file).read_bytes() for file in files)


def launched_kernels():
    shim = "".join(file.read_text() for file in (CRATE / "shim").glob("*.cpp"))
    return {name for choice in re.findall(r"launch\(stream, ([^,]+),", shim) for name in re.findall(r'"(\w+)"', choice)}


def compiled(source, architecture):
    """NVRTC's log and its machine code."""
    nvrtc, program = ctypes.CDLL(str(LIBRARIES / "libnvrtc.so.12")), ctypes.c_void_p()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"sublet.cu", 0, None, None) == 0
    nvrtc.nvrtcCompileProgram(program, 2, (ctypes.c_char_p * 2)(b"-arch=sm_%d" % architecture, b"-std=c++17"))

    def read(what):
        size = ctypes.c_size_t()
        nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
        result = ctypes.create_string_buffer(size.value)
        nvrtc[f"nvrtcGet{what}"](program, result)
        return result

    return read("ProgramLog").value.decode(), read("CUBIN").raw


@pytest.mark.parametrize("card", CARDS)
def test_the_kernels_that_are_launched_compile_with_no_warning(card):
    log, code = compiled(kernel_source(), CARDS[card])
    assert log == ""
    # Each kernel has a section of its own.
    built = {name.decode() for name in re.findall(rb"\.nv\.info\.(\w+)\0", code)}
    assert built == launched_kernels()
    assert "attention_72" in built
