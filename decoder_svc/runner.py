"""Runs a scheduled batch on the device, by the fastest path that works there."""

import dataclasses
import logging
import threading

from cache_daemon.kv_cache import KVCache
from decoder_svc import selftest
from decoder_svc.alignment import watch_chunk
from decoder_svc.compilation import AotCompiler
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

_NOT_COMPILED = "the step did not compile, so it runs uncompiled"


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
        # Compiled code may rewrite all of a tensor to change a part, so its self-test runs alone.
        self._turn = threading.Lock()
        self._background: tuple[AotCompiler, threading.Thread] | None = None
        self._graphs = self._unpadded(self.state, step)

    @property
    def captured(self) -> bool:
        return self.mode == "cuda-graphs"

    @property
    def recompilations(self) -> int:
        return self._compiled.compilations - self._warm_compilations if self._compiled else 0

    def launch(self, batch: ScheduledBatch) -> Collect:
        with self._turn:
            self._prepare(batch)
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
            self._use_compiled(compiled := CompiledStep())
        except Exception as error:
            self._warn(_NOT_COMPILED, error)
            return
        self._compiled, self._warm_compilations = compiled, compiled.compilations

    def use_aot_compiler(self, cached_only: bool = False) -> None:
        """For a CPU. Unless the step is cached, returns at once and switches when it is built."""
        try:
            aot = AotCompiler(self.state)
        except Exception as error:
            self._warn(_NOT_COMPILED, error)
            return

        def switch() -> None:
            try:
                if not aot.is_cached:
                    aot.build()
                self._use_compiled(aot.load())
                log.info("The decoder step has passed its self-test, and now runs compiled")
            except Exception as error:
                if not aot.cancelled.is_set():
                    self._warn(_NOT_COMPILED, error)

        if aot.is_cached:
            switch()
        elif cached_only:
            log.info("The decoder step runs uncompiled, because the cache has no compiled one")
        elif not compiler():
            self.warnings.append("no C++ compiler was found, so the step runs uncompiled")
            log.warning("The decoder step runs uncompiled, because no C++ compiler was found")
        else:
            log.info("Compiling the decoder step in the background; it runs uncompiled meanwhile")
            self._background = aot, threading.Thread(target=switch, name="compiler", daemon=True)
            self._background[1].start()

    def wait_for_compiler(self) -> None:
        """Returns once `mode` and `warnings` are final."""
        if self._background:
            self._background[1].join()

    def close(self) -> None:
        """Abandons a compilation that is still going on."""
        if self._background:
            self._background[0].cancel()
        self.wait_for_compiler()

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

    def _prepare(self, batch: ScheduledBatch) -> None:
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

    def _use_compiled(self, compiled: Step) -> None:
        with self._turn:
            # Both have buffers of their own: a step may be launched, and not yet collected.
            ours, eager = (self._unpadded(self.state, function) for function in (compiled, step))
            selftest.check_steps(ours, eager, self.state, [1, 3])
            self._graphs, self._step, self.mode = ours, compiled, "compiled"

    def _unpadded(self, state: StepState, function: Step) -> GraphRunner:
        # Without graphs a spare row is pure cost, so every size is a bucket.
        return GraphRunner(state, function, range(1, self._max_rows + 1))

    def _warn(self, problem: str, error: Exception) -> None:
        self.warnings.append(slow_path(problem, error))


def start_runner(
    model: DecoderModel,
    kv_cache: KVCache,
    runtime: Runtime,
    compile: bool,
    cached_only: bool = False,
) -> ModelRunner:
    """Returns once it can serve: on CUDA compiled and captured, on a CPU maybe still compiling."""
    compile = compile and not (cached_only and runtime.is_cuda)  # CUDA has no step to load.
    if runtime.is_cuda:
        keep_compiled_code()
    runner = ModelRunner(model, kv_cache, REFERENCE if runtime.is_cuda else model.backend)
    if runtime.is_cuda:
        runner.use_kernel(model.backend)
    # Compiled, the reference's writes would copy the cache.
    if not compile or runner.state.backend.name == "reference":
        log.info("The decoder step runs uncompiled")
    elif runtime.is_cuda:
        log.info("Compiling the decoder step; the first time takes a minute or two")
        runner.use_compiler()
    else:
        runner.use_aot_compiler(cached_only)
    if runtime.is_cuda:
        runner.use_graphs(CudaCapture())
    return runner
