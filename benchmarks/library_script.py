"""A user's script: threads that share an `Engine`, in a process that sets nothing up for it."""

import pickle
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from benchmarks.data import Sample
from benchmarks.task import BASE, STREAMS
from slotstream import Engine


@dataclass(frozen=True)
class Pass:
    """One program's pass over the clips."""

    mode: str  # of the decoder's step
    seconds: float
    cpu_seconds: float
    texts: list[str]


def transcribe_all(clips: Sequence[Sample], warm_up: Sample) -> Pass:
    with Engine(BASE, device="cpu", reuse=False) as engine, ThreadPoolExecutor(STREAMS) as threads:

        def transcribe(clip: Sample) -> str:
            return engine.transcribe(clip.path, language=clip.language, seed=0).text

        transcribe(warm_up)
        mode = engine.stats().replicas[0].decoder.mode
        began, cpu_began = time.monotonic(), time.process_time()
        texts = list(threads.map(transcribe, clips))
        return Pass(mode, time.monotonic() - began, time.process_time() - cpu_began, texts)


def main() -> None:
    pickle.dump(transcribe_all(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
