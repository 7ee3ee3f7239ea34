"""What is served, and how hard.

The weights are random, so every request is held to the same number of tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks import random_models
from benchmarks.audio import RATE, read_audio, write_wav
from benchmarks.peers.install import ROOT

CLIP = ROOT / "samples/speech.flac"
PHOTO = ROOT / "samples/photo.jpg"
_WINDOW_SECONDS = 28


@dataclass(frozen=True)
class Shapes:
    name: str
    make: Callable[[Path], Path]
    toy: Callable[[Path], Path]  # stands in for them on a CPU
    slots: int  # of each kind. All four servers and their pools fit in 80 GB.
    cached_tail: bool = False


@dataclass(frozen=True)
class Case:
    name: str
    shapes: Shapes
    media: Path | None  # None: a recording that nearly fills a window
    tokens: int
    target: float | None = None  # requests a second, on an H100 or H200

    def file(self, scratch: Path) -> Path:
        if self.media:
            return self.media
        if not (path := scratch / "window.wav").exists():
            write_wav(path, [np.resize(read_audio(CLIP), _WINDOW_SECONDS * RATE)])
        return path

    def for_a_cpu(self) -> "Case":
        shapes = replace(self.shapes, make=self.shapes.toy, slots=4)
        return replace(self, shapes=shapes, tokens=8, target=None)


_TURBO = Shapes(
    "turbo", random_models.whisper_turbo, random_models.whisper_toy, 192, cached_tail=True
)
_LARGE = Shapes("large-v3", random_models.whisper_large, random_models.whisper_toy, 112)
_CANARY = Shapes("canary", random_models.canary_large, random_models.canary_toy, 96)
_BLIP = Shapes("blip", random_models.blip_large, random_models.blip_toy, 96)

CASES = (
    Case("turbo, a clip", _TURBO, CLIP, 32, target=200),
    Case("turbo, a window", _TURBO, None, 32),
    Case("large-v3, a window", _LARGE, None, 96, target=68),
    Case("Canary, a clip", _CANARY, CLIP, 32),
    Case("BLIP, a photograph", _BLIP, PHOTO, 32),
)
