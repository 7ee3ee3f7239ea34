"""What is timed without a server: the decode step, and transformers.

Each model has a process for these. All get ready at once, and are then timed in turn.
"""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.audio import read_audio
from benchmarks.oracle import Oracle
from benchmarks.random_models import random_media, start_prompt
from benchmarks.rig import Rig
from benchmarks.step_timing import median_seconds, read_bandwidth, step_bytes, stepper
from model_runtime.checkpoint import open_checkpoint

ROWS = (1, 8, 32)


@dataclass(frozen=True)
class StepTime:
    rows: int
    seconds: float
    floor: float  # what reading its bytes takes, at `bandwidth`
    bandwidth: float


@functools.cache
def _rig(folder: Path, device: str) -> Rig:
    """Its compiled step goes to the cache on disk, where the server finds it."""
    cuda = device == "cuda"
    precision = "float16" if cuda else "float32"
    sizes = {"slots": ROWS[-1], "self_slots": ROWS[-1]}
    rig = Rig(folder, **sizes, device=device, precision=precision, compile=cuda)
    if rig.runner.warnings:
        raise RuntimeError(f"the step is on a slow path: {rig.runner.warnings[0]}")
    rig.kv_cache.cross_kv.normal_()
    rig.kv_cache.self_kv.normal_()
    return rig


def prepare_steps(folder: Path, device: str) -> None:
    torch.cuda.empty_cache()  # of the weights' making
    _rig(folder, device)


def time_steps(folder: Path, device: str) -> list[StepTime]:
    rig = _rig(folder, device)
    bandwidth = read_bandwidth(rig.runtime)
    return [
        StepTime(
            rows,
            median_seconds([stepper(rig.runner, rows)], repeats=100 if rig.runtime.is_cuda else 1)[
                0
            ],
            step_bytes(rig, rows) / bandwidth,
            bandwidth,
        )
        for rows in ROWS
    ]


def time_transformers(folder: Path, device: str, file: Path, tokens: int, batch: int) -> float:
    """Returns windows a second, for whole batches of decoded media: the peer's best case."""
    checkpoint = open_checkpoint(str(folder))
    oracle = Oracle(checkpoint, device, torch.float16 if device == "cuda" else torch.float32)
    speech = checkpoint.spec.kind == "speech"
    windows = [read_audio(file).tobytes() if speech else random_media(checkpoint.spec, 0)] * batch
    options: dict[str, Any] = {"min_new_tokens": tokens, "max_new_tokens": tokens}

    def run() -> object:
        encoded = oracle.encode(oracle.features(windows))
        return oracle.generate(encoded, start_prompt(checkpoint.spec), **options)

    return batch / median_seconds([run], repeats=2, warm_ups=1)[0]
