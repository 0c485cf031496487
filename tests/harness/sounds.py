"""Sounds for tests, and their encodings."""

import base64
import io

import numpy as np
import soundfile

from harness.chat import Json, text_part

RATE = 16_000


def chord(seed: int, seconds: float = 1.0, rate: int = RATE) -> np.ndarray:
    """Many tones under a smooth swell. A seed gives the same sound at any rate that can carry 7 kHz."""
    random, time = np.random.default_rng(seed), np.arange(round(seconds * rate)) / rate
    tones = sum(random.random() ** 3 * np.sin(2 * np.pi * random.uniform(50, 7000) * time) for _ in range(200))
    samples: np.ndarray = 0.03 * tones * np.sin(np.pi * time / seconds) ** 2
    return samples


def encode(samples: np.ndarray, rate: int = RATE, kind: str = "WAV", subtype: str | None = None) -> bytes:
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=kind)
    return file.getvalue()


def sound_part(file: bytes) -> Json:
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(file).decode(), "format": "wav"}}


def hear(file: bytes, question: str = "?") -> list[Json]:
    """A conversation about one sound."""
    return [{"role": "user", "content": [sound_part(file), text_part(question)]}]
