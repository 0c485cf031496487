"""Sublet's CUDA kernels compile for each supported card, with the compiler that a server uses at start."""

import ctypes
import re
from importlib.metadata import distribution

import pytest

from harness.cache import ROOT
from models.shaped import KERNEL_FORMATS

CRATE = ROOT / "shared/kernels"
LIBRARIES = distribution("nvidia-cuda-nvrtc-cu12").locate_file("nvidia/cuda_nvrtc/lib")
F16, Q4_0, Q8_0 = 1, 2, 8
# With each card, another variant of attention.
CARDS = {
    "RTX 3090": (86, {"KEY_TYPE": Q4_0, "VALUE_TYPE": Q4_0, "GROUP": 8}),
    "RTX 4090": (89, {"KEY_TYPE": Q8_0, "VALUE_TYPE": Q8_0, "GROUP": 6}),
    "H100": (90, {"KEY_TYPE": Q8_0, "VALUE_TYPE": F16, "GROUP": 16}),
    "RTX 5090": (120, {"KEY_TYPE": F16, "VALUE_TYPE": Q4_0, "GROUP": 4}),
}
ROUTED = {"SHARED_FORMAT": "Q8_0", "BLOCKS": 2, "SLOTS": 9}
LAUNCHERS = "".join(file.read_text() for file in (CRATE / "src").rglob("*.rs") if file.name != "nvrtc.rs")
FORMATS = re.search(r"const FORMATS: .*?= \[(.*?)\];", (CRATE / "src/formats.rs").read_text(), re.DOTALL)


def modules():
    for files in re.findall(r"source!\(([^)]+)\)", LAUNCHERS):
        yield b"".join((CRATE / "cuda" / file).read_bytes() for file in re.findall(r'"(.+?)"', files))


def compiled(source, architecture, macros):
    """NVRTC's log and its machine code."""
    nvrtc, program = ctypes.CDLL(str(LIBRARIES / "libnvrtc.so.12")), ctypes.c_void_p()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"sublet.cu", 0, None, None) == 0
    options = [f"-arch=sm_{architecture}", "-std=c++17", *(f"-D{name}={value}" for name, value in macros.items())]
    nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*map(str.encode, options)))

    def read(what):
        size = ctypes.c_size_t()
        nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
        result = ctypes.create_string_buffer(size.value)
        nvrtc[f"nvrtcGet{what}"](program, result)
        return result

    return read("ProgramLog").value.decode(), read("CUBIN").raw


@pytest.mark.parametrize("card", CARDS)
def test_the_kernels_that_are_launched_compile_with_no_warning(card):
    built = set()
    for source in modules():
        architecture, macros = CARDS[card]
        log, code = compiled(source, architecture, macros | {"FORMAT": "Q4_K", "GRID_WORDS": 1} | ROUTED)
        assert log == ""
        # Each kernel has a section of its own.
        built |= {name.decode() for name in re.findall(rb"\.nv\.info\.(\w+)\0", code)}
    assert built == set(re.findall(r'\bc"(\w+)"', LAUNCHERS))
    assert {"attention_72", "paged_prefill"} <= built


@pytest.mark.parametrize("kernel", [b"routed_down", b"matmul_1", b"tiled", b"look_up"])
def test_the_products_compile_in_each_format(kernel):
    [source] = (source for source in modules() if b") " + kernel in source)
    assert {kind.name for kind in KERNEL_FORMATS} == set(re.findall(r"Type::(\w+)", FORMATS[1]))
    for kind in KERNEL_FORMATS:
        log, code = compiled(source, 86, {"FORMAT": kind.name} | ROUTED)
        assert log == "" and kernel in code
