"""Python stubs for the public gRPC service, compiled from the repository's protos."""

import functools
import importlib
import sys
from types import ModuleType, SimpleNamespace

import grpc_tools
from grpc_tools import protoc

from harness.cache import ROOT
from harness.server import scratch_folder


@functools.cache
def protos() -> SimpleNamespace:
    """Every message, enum and stub of `sublet.v1`, by name."""
    out = scratch_folder() / "stubs"
    out.mkdir()
    sources = sorted((ROOT / "proto").rglob("sublet/v1/*.proto"))
    includes = [f"-I{sources[0].parents[2]}", f"-I{grpc_tools.__path__[0]}/_proto"]
    if protoc.main(["protoc", *includes, f"--python_out={out}", f"--grpc_python_out={out}", *map(str, sources)]):
        raise RuntimeError("the protos do not compile")
    sys.path.append(str(out))
    modules: list[ModuleType] = [
        importlib.import_module(f"sublet.v1.{source.stem}{suffix}")
        for source in sources
        for suffix in ("_pb2", "_pb2_grpc")
    ]
    return SimpleNamespace(**{name: value for m in modules for name, value in vars(m).items() if name[0].isupper()})
