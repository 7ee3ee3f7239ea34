"""Runs a scheduled batch on the device, by the fastest path that works there."""

import dataclasses
import logging

from cache_daemon.kv_cache import KVCache
from decoder_svc import selftest
from decoder_svc.alignment import watch_chunk
from decoder_svc.graphs import (
    Collect,
    CompiledStep,
    GraphRunner,
    Step,
    bucket_sizes,
    keep_compiled_code,
)
from decoder_svc.jobs import AlignJob
from decoder_svc.layers import DecoderModel
from decoder_svc.sampling.logits_processors import LogitsProcessorState
from decoder_svc.scheduler import ScheduledBatch
from decoder_svc.step import StepState, extend, fork, step
from model_runtime.config import PROMPT_ROWS
from model_runtime.devices import Capture, CudaCapture, Runtime, slow_path
from model_runtime.kernels.backends import REFERENCE, Backend
from model_runtime.kernels.native import compiler

log = logging.getLogger(__name__)


class ModelRunner:
    """Starts on the reference path. Each `use_` method tries something faster, and if that fails
    keeps what it had and says so in `warnings`."""

    def __init__(
        self, model: DecoderModel, kv_cache: KVCache, backend: Backend = REFERENCE
    ) -> None:
        processors = LogitsProcessorState.create(
            model.spec, kv_cache.self_kv.shape[2], kv_cache.self_kv.device
        )
        self.state = StepState(model, kv_cache, processors, backend)
        self.mode = "eager"
        self.warnings = list(model.backend.warnings)
        self._max_rows = kv_cache.scratch_self + PROMPT_ROWS
        self._step: Step = step
        self._compiled: CompiledStep | None = None
        self._warm_compilations = 0
        self._graphs = self._unpadded(self.state, step)

    @property
    def captured(self) -> bool:
        return self.mode == "cuda-graphs"

    @property
    def recompilations(self) -> int:
        return self._compiled.compilations - self._warm_compilations if self._compiled else 0

    def launch(self, batch: ScheduledBatch) -> Collect:
        state = self.state
        for job in batch.new_suppressions:
            params = job.params
            state.processors.set_suppressed(job.slots[0], params.allowed_tokens, params.suppressed)
        for source, target, length in batch.forks:
            fork(state, source, target, length)
        match batch.extend:
            case AlignJob() as aligning, chunk:
                aligning.chunks.append(watch_chunk(state, aligning, chunk))
            case _, chunk:
                extend(state, chunk)
        return self._graphs.launch(batch.rows)

    def use_kernel(self, backend: Backend) -> None:
        try:
            state = dataclasses.replace(self.state, backend=backend)
            selftest.check_attention(state.backend, state)
            self._graphs, self.state = self._unpadded(state, step), state
        except Exception as error:
            self._warn("the attention kernel failed its self-test, so the reference runs", error)

    def use_compiler(self) -> None:
        try:
            compiled = CompiledStep()
            buckets = self._unpadded(self.state, compiled)
            selftest.check_steps(buckets, self._graphs, self.state, [1, 3])
        except Exception as error:
            self._warn("the step did not compile, so it runs uncompiled", error)
            return
        self._graphs, self._step, self.mode = buckets, compiled, "compiled"
        self._compiled, self._warm_compilations = compiled, compiled.compilations

    def use_graphs(self, capture: Capture) -> None:
        try:
            sizes = bucket_sizes(self._max_rows)
            buckets = GraphRunner(self.state, self._step, sizes, capture)
            # Both graphs of every bucket, with spare rows.
            counts = [smaller + 1 for smaller in [0, *sizes[:-1]] for _ in range(2)]
            eager = self._unpadded(self.state, step)
            selftest.check_steps(buckets, eager, self.state, counts)
        except Exception as error:
            self._warn("graph capture failed its self-test, so steps are not captured", error)
            return
        self._graphs, self.mode = buckets, "cuda-graphs"
        self._warm_compilations += self.recompilations

    def _unpadded(self, state: StepState, function: Step) -> GraphRunner:
        # Without graphs a spare row is pure cost, so every size is a bucket.
        return GraphRunner(state, function, range(1, self._max_rows + 1))

    def _warn(self, problem: str, error: Exception) -> None:
        self.warnings.append(slow_path(problem, error))


def start_runner(
    model: DecoderModel, kv_cache: KVCache, runtime: Runtime, compile: bool
) -> ModelRunner:
    """Returns once it is warm."""
    if compile:
        keep_compiled_code()
    runner = ModelRunner(model, kv_cache, REFERENCE if runtime.is_cuda else model.backend)
    if runtime.is_cuda:
        runner.use_kernel(model.backend)
    if not compile:
        log.info("The decoder step runs uncompiled, which starts sooner")
    elif not runtime.is_cuda and not compiler():
        runner.warnings.append("no C++ compiler was found, so the step runs uncompiled")
        log.warning("The decoder step runs uncompiled, because no C++ compiler was found")
    elif runner.state.backend.name != "reference":  # Compiled, its writes would copy the cache.
        log.info("Compiling the decoder step; the first time takes a minute or two")
        runner.use_compiler()
    if runtime.is_cuda:
        runner.use_graphs(CudaCapture())
    return runner
