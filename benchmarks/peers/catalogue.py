"""The peers, and the ways of spreading each over the cores that are worth trying."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.peers import install
from benchmarks.task import BLIP, CANARY, STREAMS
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
    layouts: tuple[Layout, ...]  # a speech peer's first has one worker

    def unbatched(self) -> "Peer":
        return replace(self, layouts=tuple(each for each in self.layouts if not each.batched))


_WORKERS = [count for count in (1, 2, 4, STREAMS) if count <= CORES]
_PLAIN = tuple(map(Layout, _WORKERS))
_BATCHED = tuple(Layout(count, batched=True) for count in _WORKERS)


def faster_whisper(source: str) -> Peer:
    return Peer(
        "faster-whisper",
        "with_faster_whisper",
        lambda: (install.speech_python(), install.ctranslate2_model(source)),
        _PLAIN + _BATCHED,
    )


def openvino_genai(source: str) -> Peer:
    return Peer(
        "OpenVINO GenAI",
        "with_openvino",
        lambda: (install.speech_python(), install.openvino_model(source)),
        _PLAIN,
    )


OPENVINO_BLIP = Peer(
    "OpenVINO",
    "with_openvino_blip",
    lambda: (install.vision_python(), install.openvino_blip(BLIP)),
    _BATCHED,
)
TRANSFORMERS = Peer(
    "transformers",
    "with_transformers",
    lambda: (Path(sys.executable), open_checkpoint(BLIP).folder.path),
    # Its best on two cores, of one or two workers, with and without compiling.
    (Layout(_WORKERS[-1], batched=True, compiled=True),),
)
TRANSFORMERS_CANARY = Peer(
    "transformers",
    "with_transformers_canary",
    lambda: (Path(sys.executable), install.with_chat_template(CANARY)),
    _PLAIN + _BATCHED,
)
