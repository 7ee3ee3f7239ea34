"""The peers, and the ways of spreading each over the cores that are worth trying."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.peers import install
from benchmarks.task import BASE, BLIP, STREAMS
from model_runtime.checkpoint import open_checkpoint

CORES = len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Layout:
    workers: int  # threads of one process, each with requests of its own
    batched: bool = False
    compiled: bool = False

    @property
    def threads(self) -> int:
        return CORES // self.workers

    def __str__(self) -> str:
        extras = ", batched" * self.batched + ", compiled" * self.compiled
        return f"{self.workers} × {self.threads} threads{extras}"


@dataclass(frozen=True)
class Peer:
    name: str
    module: str  # in this package
    # Installs and converts what is missing. Gives the peer's Python and its model's folder.
    prepare: Callable[[], tuple[Path, Path]]
    layouts: tuple[Layout, ...]  # the first has one worker


_WORKERS = [count for count in (1, 2, 4, STREAMS) if count <= CORES]


def _ctranslate2() -> tuple[Path, Path]:
    return install.speech_python(), install.ctranslate2_model(BASE)


FASTER_WHISPER = Peer(
    "faster-whisper", "with_faster_whisper", _ctranslate2, tuple(map(Layout, _WORKERS))
)
FASTER_WHISPER_BATCHED = Peer(
    "faster-whisper batched",
    "with_faster_whisper",
    _ctranslate2,
    tuple(Layout(count, batched=True) for count in _WORKERS),
)
OPENVINO = Peer(
    "OpenVINO GenAI",
    "with_openvino",
    lambda: (install.speech_python(), install.openvino_model(BASE)),
    tuple(map(Layout, _WORKERS)),
)
TRANSFORMERS = Peer(
    "transformers",
    "with_transformers",
    lambda: (Path(sys.executable), open_checkpoint(BLIP).folder.path),
    (
        Layout(1, batched=True),
        *map(Layout, _WORKERS[1:]),
        *(Layout(count, batched=True, compiled=True) for count in _WORKERS),
    ),
)
SPEECH_PEERS = (FASTER_WHISPER, FASTER_WHISPER_BATCHED, OPENVINO)
