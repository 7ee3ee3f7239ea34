"""Compiles the step, gives it static buffers for each bucket, and captures it as CUDA graphs."""

import bisect
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from decoder_svc.rows import BEST, OUTPUT_WIDTH, Row, SamplerOutput, plain_row, write_rows
from decoder_svc.step import StepState, step
from model_runtime.devices import Capture
from model_runtime.machine import cache_folder

Step = Callable[[StepState, Tensor], Tensor]

INDUCTOR_OPTIONS = {
    # More would mean a pool of processes, which stays and holds memory.
    "compile_threads": 1,
    # Checks in Python, around each of a step's many small kernels.
    "size_asserts": False,
    "alignment_asserts": False,
}


def keep_compiled_code() -> None:
    """Call it before any custom operator runs: torch then settles on a folder under /tmp."""
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "inductor"))
    os.environ.setdefault("TRITON_CACHE_DIR", str(cache_folder() / "triton"))


class CompiledStep:
    """For one decoder only. Call it first with several rows."""

    def __init__(self) -> None:
        self.compilations = 0
        options: dict[str, Any] = {"guard_filter_fn": _keep_input_guards}
        self._step = torch.compile(
            step, backend=self._compile, fullgraph=True, dynamic=False, options=options
        )

    def __call__(self, state: StepState, inputs: Tensor) -> Tensor:
        if not self.compilations:
            torch._dynamo.maybe_mark_dynamic(inputs, 1)
            # The number of slots follows the free memory, and must not spoil the cache on disk.
            for kv in (state.kv_cache.cross_kv, state.kv_cache.self_kv):
                torch._dynamo.maybe_mark_dynamic(kv, 2)
            for by_slot in state.processors.by_slot():
                torch._dynamo.maybe_mark_dynamic(by_slot, 0)
        return self._step(state, inputs)

    def _compile(self, graph: torch.fx.GraphModule, inputs: list[Any], **_: object) -> Any:
        from torch._inductor.compile_fx import compile_fx  # Seconds to import.

        self.compilations += 1
        return compile_fx(graph, inputs, config_patches=INDUCTOR_OPTIONS)


def _keep_input_guards(guards: list[Any]) -> list[bool]:
    # The decoder is frozen, and checking each of its tensors again would be a tenth of a step.
    return [guard.name == "inputs" or guard.guard_type == "SHAPE_ENV" for guard in guards]


# Waits for a launched step, and for all that its thread launched before it.
Collect = Callable[[], list[SamplerOutput]]


def bucket_sizes(max_rows: int) -> list[int]:
    """1, 2, 4, 8, 12, 16, 24, 32, 48, ...: beyond the first few, under a third is spare."""
    sizes = {1, 2, 4} | {size << shift for size in (8, 12) for shift in range(16)}
    return [*sorted(size for size in sizes if size < max_rows), max_rows]


class _Bucket:
    def __init__(self, state: StepState, step: Step, size: int) -> None:
        device = state.kv_cache.self_kv.device
        pinned = device.type == "cuda"
        staged = torch.zeros((len(Row._fields), size), dtype=torch.int64, pin_memory=pinned)
        results = torch.zeros((size, OUTPUT_WIDTH), pin_memory=pinned)
        inputs = torch.zeros_like(staged, device=device)

        def launch() -> None:
            inputs.copy_(staged, non_blocking=True)
            results.copy_(step(state, inputs), non_blocking=True)

        # `eager` also keeps the buffers alive, whose addresses a graph knows but does not own.
        self.launch = self.eager = launch
        self.staged = staged.numpy()
        self.results = results.numpy()

    def read(self, rows: Sequence[Row[float]]) -> list[SamplerOutput]:
        outputs = []
        for i, (token, logprob, probe) in enumerate(self.results[: len(rows), :3].tolist()):
            best = []
            if rows[i].in_beam:
                tokens, logprobs = self.results[i, 3:].reshape(2, BEST).tolist()
                best = list(zip(map(int, tokens), logprobs, strict=True))
            outputs.append(SamplerOutput(int(token), logprob, probe, best))
        return outputs


class GraphRunner:
    """Runs steps. Captured, it takes two sets of buffers in turn, so two steps may be in flight."""

    def __init__(
        self, state: StepState, step: Step, sizes: Sequence[int], capture: Capture | None = None
    ) -> None:
        self._runtime = state.model.runtime
        self._sizes = sizes
        self._spare = plain_row(0, 0, state.kv_cache.scratch_self, state.kv_cache.scratch_cross, 1)
        sets = [[_Bucket(state, step, size) for size in sizes] for _ in range(2 if capture else 1)]
        self._sets = itertools.cycle(sets)
        for buckets in sets:
            # Largest first, so that the smaller graphs fit in the memory that it leaves. Without
            # graphs, a size or two warm up them all.
            for bucket in reversed(buckets if capture else buckets[:2]):
                write_rows([self._spare], bucket.staged)
                bucket.launch()  # Compilers and libraries set themselves up outside the capture.
                if capture:
                    bucket.launch = capture(bucket.launch)
        self._runtime.synchronize()

    def launch(self, rows: Sequence[Row[float]]) -> Collect:
        """Does not wait for a GPU."""
        bucket = next(self._sets)[bisect.bisect_left(self._sizes, len(rows))]
        if rows:
            write_rows([*rows, *[self._spare] * (len(bucket.results) - len(rows))], bucket.staged)
            bucket.launch()
        wait = self._runtime.record_event()

        def collect() -> list[SamplerOutput]:
            wait()
            return bucket.read(rows)

        return collect
