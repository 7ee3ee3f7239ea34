"""Starts the decoder, and answers the calls of decoder.proto."""

import asyncio
import contextlib
import logging
import os
import secrets
from collections.abc import AsyncGenerator, Callable
from functools import partial

from cache_daemon.service import serve
from cache_daemon.writer import Attachment, CacheWriter
from decoder_svc.alignment import align
from decoder_svc.engine import DecodeEngine, EngineOutput
from decoder_svc.jobs import AlignJob, DecodeJob, Job, Probe, SamplingParams, align_job
from decoder_svc.models import load_decoder
from decoder_svc.runner import ModelRunner, start_runner
from model_runtime.checkpoint import open_checkpoint
from model_runtime.config import ReplicaConfig
from model_runtime.devices import choose_runtime, compute_thread
from model_runtime.machine import own_memory
from slotstream_protos.internal import cache_pb2, decoder_pb2
from slotstream_protos.transport import RunningService
from slotstream_protos.v1.admin_pb2 import DecoderStats, GetStatsRequest

log = logging.getLogger(__name__)


async def start(config: ReplicaConfig, host: str, token: str, cache_address: str) -> RunningService:
    runtime = choose_runtime(config)
    async with contextlib.AsyncExitStack() as stack:
        writer = await CacheWriter.connect("decoder", runtime, cache_address, token)
        stack.push_async_callback(writer.close)
        # A step is many short kernels, each of which would otherwise queue behind the encoder's.
        thread = compute_thread("decoder", config, runtime, high_priority=True)
        stack.push_async_callback(asyncio.to_thread, thread.shutdown)
        on_thread = partial(asyncio.get_running_loop().run_in_executor, thread)
        model = await on_thread(lambda: load_decoder(open_checkpoint(config.source), runtime))
        # After this the scratch slot, which the self-tests read, no longer changes.
        await writer.expect_mark("encoder")
        runner = await on_thread(
            lambda: start_runner(
                model, writer.kv_cache, runtime, config.compile, config.compile_cached_only
            )
        )
        stack.push_async_callback(asyncio.to_thread, runner.close)
        core = DecoderService(runner, writer)
        on_thread(core.engine.run).add_done_callback(core.engine_ended)
        stack.callback(core.engine.stop)
        writer.on_contention = core.engine.set_contention
        return await serve(core, decoder_pb2, writer.broken, host, token, stack)


class DecoderService:
    def __init__(self, runner: ModelRunner, writer: CacheWriter) -> None:
        loop = asyncio.get_running_loop()

        def deliver(outputs: list[EngineOutput]) -> None:
            loop.call_soon_threadsafe(self._deliver, outputs)

        self.engine = DecodeEngine(runner, deliver)
        self._spec = runner.state.model.spec
        self._writer = writer
        self._calls: dict[Job, tuple[Attachment, asyncio.Queue[EngineOutput | Exception]]] = {}

    async def decode(
        self, request: decoder_pb2.DecodeRequest
    ) -> AsyncGenerator[decoder_pb2.DecodeResponse, None]:
        params, probe = _read_params(request.params), None
        if request.HasField("probe"):
            probe = Probe(request.probe.position, request.probe.token)
        arguments = list(request.prompt), params, request.first_sequence, probe
        outputs = self._run(request.lease, lambda lease: DecodeJob(self._spec, lease, *arguments))
        async with contextlib.aclosing(outputs):
            async for output in outputs:
                yield decoder_pb2.DecodeResponse(
                    tokens=output.tokens,
                    logprobs=output.logprobs,
                    finish=self._finish(output.job) if output.last else None,
                )

    async def align(self, request: decoder_pb2.AlignRequest) -> decoder_pb2.Alignment:
        arguments = list(request.prompt), list(request.tokens), request.frames
        outputs = self._run(request.lease, lambda lease: align_job(self._spec, lease, *arguments))
        (job,) = [output.job async for output in outputs]
        assert isinstance(job, AlignJob)
        frames, probabilities = await asyncio.to_thread(align, job.chunks)
        return decoder_pb2.Alignment(frames=frames, probabilities=probabilities)

    async def count_tokens(self, _: GetStatsRequest) -> decoder_pb2.TokenCounts:
        return decoder_pb2.TokenCounts(tokens=self.engine.scheduler.token_counts())

    async def get_stats(self, _: GetStatsRequest) -> DecoderStats:
        engine, runner = self.engine, self.engine.runner
        return DecoderStats(
            steps=engine.steps,
            rows=engine.rows,
            positions=engine.scheduler.positions,
            reused_positions=engine.scheduler.reused_positions,
            recompilations=runner.recompilations,
            busy_seconds=engine.activity.busy_seconds,
            current_seconds=engine.activity.current_seconds,
            mode=runner.mode,
            attention=runner.state.backend.attention,
            kernels=runner.state.backend.name,
            warnings=runner.warnings,
            pid=os.getpid(),
            memory_bytes=own_memory(),
        )

    def engine_ended(self, running: asyncio.Future[None]) -> None:
        if error := running.exception():
            # Kernels may still be in flight, so the slots are left for the daemon to quarantine.
            log.error("The decoder failed", exc_info=error)
            self._writer.break_down(f"the decoder failed: {error}")
            for _, outputs in self._calls.values():
                outputs.put_nowait(ConnectionError(self._writer.broken.result()))

    async def _run(
        self, lease: cache_pb2.LeaseId, make: Callable[[Attachment], Job]
    ) -> AsyncGenerator[EngineOutput, None]:
        """Submits the job and yields its outputs. Closing the generator cancels the job."""
        attachment = await self._writer.attach(lease)
        try:
            job = make(attachment)
        except Exception:
            self._writer.detach(attachment)
            raise
        # From here on the engine's last output detaches, whatever becomes of this call. The queue
        # is as bounded as the job's tokens are, so the engine never waits for the caller.
        _, outputs = self._calls[job] = attachment, asyncio.Queue[EngineOutput | Exception]()
        self.engine.submit(job)
        try:
            while isinstance(output := await outputs.get(), EngineOutput):
                yield output
                if output.last:
                    return
            raise output
        finally:
            job.cancel()

    def _deliver(self, outputs: list[EngineOutput]) -> None:
        for output in outputs:
            attachment, queue = self._calls[output.job]
            if output.last:
                del self._calls[output.job]
                self._writer.detach(attachment)
            queue.put_nowait(self._failure(output.job) or output if output.last else output)

    def _failure(self, job: Job) -> Exception | None:
        if job.error or job.complete or job.cancelled:
            return job.error
        if self._writer.broken.done():
            return ConnectionError(self._writer.broken.result())
        return self._writer.dropped(job.lease.generation)

    def _finish(self, job: Job) -> decoder_pb2.Finish | None:
        if not isinstance(job, DecodeJob) or not (result := job.search.result):
            return None
        return decoder_pb2.Finish(
            stopped=result.tokens[-1] == self._spec.eos_token_id,
            sum_logprob=sum(result.logprobs),
            probe_probability=job.probe_probability,
        )


def _read_params(params: decoder_pb2.SamplingParams) -> SamplingParams:
    given = {field.name: value for field, value in params.ListFields()}
    given["allowed_tokens"] = tuple(params.allowed_tokens)
    given["suppressed"] = tuple(tuple(phrase.tokens) for phrase in params.suppressed)
    return SamplingParams(**{"seed": secrets.randbits(32), **given})
