"""The test models, made on first use."""

import hashlib
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from harness.cache import ROOT, cached

QWEN4 = ("--tiny", "--residual-gain", "0.5", "--draft-dims", "20")


@dataclass(frozen=True)
class Model:
    """A folder with a model and its vision encoder."""

    folder: Path

    @property
    def model(self) -> Path:
        return self.folder / "model.gguf"

    @property
    def mmproj(self) -> Path:
        return self.folder / "mmproj.gguf"

    @property
    def flags(self) -> tuple[str, ...]:
        return ("-m", str(self.model), "--mmproj", str(self.mmproj))


def generated(name: str, script: str, *arguments: str) -> Model:
    """What `script FOLDER arguments` writes. It runs again when the script or the arguments change."""
    source = ROOT / script
    recipe = " ".join([hashlib.sha256(source.read_bytes()).hexdigest(), *arguments])

    def make(folder: Path) -> None:
        subprocess.run(
            [sys.executable, source, folder, *arguments],
            check=True,
            env=os.environ | {"PYTHONPATH": f"{ROOT / 'tests'}:{ROOT / 'deploy'}"},
        )

    return Model(cached(f"models/{name}", recipe, make))


def small() -> Model:
    """Qwen3.6's architecture in 47 MB of random weights: hybrid, M-RoPE, with an MTP head that is often wrong.

    A byte of text is one token, and a reply never ends by itself. Its text barely depends on the context; its
    logprobs do. A prompt token costs it about 3 ms of one core, so keep prompts short.
    """
    return generated("small", "tests/models/shaped.py", "--small", "--residual-gain", "1", "--draft-dims", "28")


def small_with_large_encoder() -> Model:
    """With an mmproj of the full size, 858 MiB."""
    return generated("large-encoder", "tests/models/shaped.py", "--small", "--residual-gain", "1", "--large-encoder")


def tiny(*options: str) -> Model:
    """The small model's architecture in 2 MB of floats, for tests of many requests or long prompts.

    `options` are those of shaped.py, such as --merged.
    """
    arguments = ("--tiny", "--residual-gain", "1", "--draft-dims", "32", *options)
    return generated("".join(["tiny", *options]), "tests/models/shaped.py", *arguments)


def qwen4(*options: str) -> Model:
    """Qwen4's architecture in floats, with an indexer that picks 64 cells. `options` are those of qwen4.py."""
    return generated("".join(["qwen4", *options]), "tests/models/qwen4.py", *QWEN4, *options)


def family(name: str) -> Model:
    """A tiny model of another family than Qwen's. Only Gemma has an mmproj."""
    return generated(name, "tests/models/families.py", name)


def llama(*options: str) -> Model:
    """A tiny model that has neither a recurrent state nor a sliding window, nor an mmproj. It takes --long-rope."""
    return generated("".join(["llama", *options]), "tests/models/llama.py", *options)


def adapter(name: str) -> Path:
    """A LoRA adapter for the tiny model: law or art; or for the dense one: dense."""
    return generated("adapters", "tests/models/adapters.py").folder / f"{name}.gguf"


def audio(name: str) -> Path:
    """An mmproj with an audio encoder: conformer, which has Gemma's vision encoder too, whisper or frames."""
    return generated("audio", "tests/models/audio.py").folder / f"{name}.gguf"


def specialist(name: str) -> Path:
    """A tiny model for one job: coder, reranker or cross-encoder; or the reranker's mmproj."""
    return generated("specialists", "tests/models/specialists.py").folder / f"{name}.gguf"


def dense(*options: str) -> Model:
    """The tiny model without experts, as Qwen3.6-27B is built."""
    return tiny("--dense", *options)


def smollm() -> Model:
    """SmolLM2-135M-Instruct, with real weights and no mmproj."""
    return generated("smollm", "tests/models/smollm.py")


def smolvlm() -> Model:
    """SmolVLM-256M-Instruct, with real weights. It has no MTP head, and a picture takes it seconds."""
    return generated("smolvlm", "deploy/smolvlm_to_gguf.py")
