"""CUDA kernels, compiled for the CPU with cuda_on_cpu.hpp."""

import ctypes
import re
import subprocess
from pathlib import Path

import numpy as np

from harness.cache import ROOT

KERNELS = ROOT / "shared/kernels/cuda"
Sizes = tuple[int, ...]


def floats(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def unwritten(shape: int | Sizes, kind: type = np.float32) -> np.ndarray:
    return np.full(shape, np.nan if np.issubdtype(kind, np.floating) else 1 << 30, kind)


def sigmoid(x: np.ndarray) -> np.ndarray:
    result: np.ndarray = 1 / (1 + np.exp(-x))
    return result


def error(result: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(result - expected) / np.linalg.norm(expected))


def fields_of(struct: str, source: str) -> list[str]:
    """Those that hold one number or pointer, as C++ names them."""
    found = re.search(rf"struct {struct} {{(.*?)\n}};", re.sub(r"//.*", "", source), re.DOTALL)
    assert found, f"no struct {struct}"
    fields, macros = [], dict(re.findall(r"#define (\w+) (\d+)", source))
    for declaration in found[1].split(";")[:-1]:
        kind = declaration.split()[0]
        for name, count in re.findall(r"(\w+)(?:\[(\w+)\])?\s*(?:,|$)", declaration):
            inner = (
                [f".{field}" for field in fields_of(kind, source)]
                if kind[0].isupper() and "*" not in declaration
                else [""]
            )
            fields += [
                name + part for part in ([f"[{i}]" for i in range(int(macros.get(count, count)))] if count else inner)
            ]
    return fields


class CpuKernels:
    def __init__(self, library: Path, files: list[str], more: str = "", **defines: int | str) -> None:
        """`more` is source that follows the files."""
        source = "".join((KERNELS / file).read_text() for file in files) + more
        structs = dict(re.findall(r"KERNEL\(.*\) (\w+)\(const (?:__grid_constant__ )?(\w+) a\)", source))
        self.fields = {kernel: fields_of(struct, source) for kernel, struct in structs.items()}
        for struct in set(structs.values()):
            filling = "".join(f"assign(a.{field}, *values++);" for field in fields_of(struct, source))
            source += f"void fill({struct} & a, const double * values) {{ {filling} }}\n"
        for kernel, struct in structs.items():
            source += f'extern "C" void launch_{kernel}(const Index * sizes, const double * values) {{'
            source += f"{struct} a; fill(a, values); launch({kernel}, sizes[0], sizes[1], a); }}\n"
        options = ["-std=c++20", "-O1", "-fno-strict-aliasing", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-fno-gnu-unique"]
        options += [f"-D{name}={value}" for name, value in defines.items()]
        options += ["-w", "-include", str(ROOT / "tests/harness/cuda_on_cpu.hpp")]
        subprocess.run(["g++", *options, "-xc++", "-", "-o", library], input=source, text=True, check=True)
        self.library = ctypes.CDLL(str(library))

    def launch(self, kernel: str, grid: Sizes, block: Sizes, argument: dict[str, np.ndarray | float]) -> None:
        """Fields that `argument` lacks are zero."""
        assert argument.keys() <= set(self.fields[kernel])
        values = (argument.get(field, 0) for field in self.fields[kernel])
        numbers = np.array([it.ctypes.data if isinstance(it, np.ndarray) else it for it in values], np.float64)
        sizes = np.array([(*it, 1, 1)[:3] for it in (grid, block)], np.uint32)
        self.library[f"launch_{kernel}"](sizes.ctypes, numbers.ctypes)
