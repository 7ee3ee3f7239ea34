"""Times the decoder's step, and the least that the memory's bandwidth allows it."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence

import torch

from benchmarks.rig import Rig
from decoder_svc.graphs import Collect
from decoder_svc.rows import plain_row
from decoder_svc.runner import ModelRunner
from decoder_svc.scheduler import ScheduledBatch
from model_runtime.devices import Runtime

POSITION = 32  # of the timed rows: the middle of a usual text


def median_seconds(
    runs: Sequence[Callable[[], object]], repeats: int, warm_ups: int = 2
) -> list[float]:
    """The runs take turns, so that a drifting machine treats them alike."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(warm_ups + repeats):
        for run, taken in zip(runs, times, strict=True):
            start = time.perf_counter()
            run()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken[warm_ups:]) for taken in times]


def stepper(runner: ModelRunner, rows: int, windows: int | None = None) -> Callable[[], object]:
    """One step with its copies, as the engine runs it. By default each row has its own window."""
    length = runner.state.model.spec.max_source_positions
    plain = (plain_row(7 + i, POSITION, i, i % (windows or rows), length) for i in range(rows))
    batch = ScheduledBatch(rows=[row._replace(timestamps=1) for row in plain])

    in_flight: deque[Collect] = deque()

    def run() -> None:
        in_flight.append(runner.launch(batch))
        if len(in_flight) > runner.captured:
            in_flight.popleft()()

    return run


def step_bytes(rig: Rig, rows: int) -> int:
    """What a step must read: the decoder's weights once, and each row's keys and values."""
    spec, stack = rig.spec, rig.spec.decoder
    layer = stack.hidden_size * (6 * stack.hidden_size + 2 * stack.intermediate_size)
    weights = stack.num_layers * layer + spec.vocab_size * stack.hidden_size
    weight_size = 1 if rig.runtime.precision == "int8" else rig.runtime.dtype.itemsize
    cached = (
        rig.kv_cache.cross_kv[:, :, 0].nbytes + rig.kv_cache.self_kv[:, :, 0, :, :POSITION].nbytes
    )
    return weights * weight_size + rows * cached


def read_bandwidth(runtime: Runtime) -> float:
    """Bytes a second, from summing far more memory than any cache holds."""
    data = torch.rand(1 << (30 if runtime.is_cuda else 27), device=runtime.device)
    (seconds,) = median_seconds([lambda: data.sum().item()], repeats=15)
    return data.nbytes / seconds
