"""Takes waiting windows in batches, and writes each only while its lease is good."""

import asyncio
import logging
from collections.abc import Callable, Container
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from cache_daemon.writer import Attachment, CacheWriter
from encoder_svc.layers import EncoderInput, Pause, WindowShape
from encoder_svc.preemption import PreemptibleThread
from encoder_svc.runner import EncoderRunner
from model_runtime.priority import FairQueue, Priority, Ticket
from model_runtime.tasks import Activity
from slotstream_protos.internal import cache_pb2
from slotstream_protos.v1.admin_pb2 import EncoderStats

log = logging.getLogger(__name__)

Content: TypeAlias = cache_pb2.Content.ValueType


@dataclass(frozen=True, eq=False)
class _Waiting:
    priority: Priority
    lease: cache_pb2.LeaseId
    window: EncoderInput
    shape: WindowShape
    result: asyncio.Future[Content]

    def finish(self, outcome: Content | BaseException) -> None:
        if self.result.done():  # The caller has left.
            return
        if isinstance(outcome, BaseException):
            self.result.set_exception(outcome)
        else:
            self.result.set_result(outcome)


class Batcher:
    def __init__(self, runner: EncoderRunner, writer: CacheWriter, thread: Executor) -> None:
        self.stats = EncoderStats(
            cached_tail=runner.model.cached_tail, mode=runner.mode, warnings=runner.warnings
        )
        self.activity = Activity()
        self._runner = runner
        self._writer = writer
        self.thread = PreemptibleThread(thread)
        self._queue = FairQueue[_Waiting]()
        self._arrived = asyncio.Event()

    async def encode(
        self, lease: cache_pb2.LeaseId, window: EncoderInput, ticket: Ticket
    ) -> Content:
        result: asyncio.Future[Content] = asyncio.get_running_loop().create_future()
        waiting = _Waiting(ticket.priority, lease, window, self._runner.measure(window), result)
        self._queue.add(waiting, ticket)
        self._arrived.set()
        self._arrived.clear()
        try:
            return await result
        finally:
            if waiting in self._queue:
                self._queue.remove(waiting)

    async def run(self) -> None:
        # A GPU runs one batch while the host prepares the next. A CPU has a pass of each priority
        # in hand, of which the more urgent interrupts the other.
        on_gpu = self._runner.runtime.is_cuda
        lanes = [set(Priority)] * 2 if on_gpu else [{priority} for priority in Priority]
        await asyncio.gather(*map(self._work, lanes))

    async def _work(self, lane: Container[Priority]) -> None:
        while True:
            if batch := self._take(lane):
                await self._encode_batch(batch)
            else:
                await self._arrived.wait()

    def _take(self, lane: Container[Priority]) -> list[_Waiting]:
        """Removes the window whose turn it is, and as many of its size as can join it."""
        if (first := self._queue.peek(lambda waiting: waiting.priority in lane)) is None:
            return []
        others = (each for each in self._queue if each is not first and each.priority in lane)
        alike = [first, *(each for each in others if each.shape.size == first.shape.size)]
        for waiting in (batch := alike[: self._runner.batch_size(len(alike))]):
            self._queue.serve(waiting)
        return batch

    async def _encode_batch(self, batch: list[_Waiting]) -> None:
        # Attaching this late lets the slots of a window that was still waiting be freed at once.
        answers = await asyncio.gather(
            *(self._writer.attach(waiting.lease) for waiting in batch), return_exceptions=True
        )
        work: dict[Attachment, _Waiting] = {}
        for waiting, answer in zip(batch, answers, strict=True):
            if isinstance(answer, BaseException):
                waiting.finish(answer)
            elif answer.content:  # Written once: others may be reading it.
                self._writer.detach(answer)
                waiting.finish(answer.content)
            else:
                work[answer] = waiting
        if not work:
            return
        try:
            with self.activity:
                launching = self.thread.submit(batch[0].priority, partial(self._launch, work))
                wait = await asyncio.wrap_future(launching)
                if self._runner.runtime.is_cuda:
                    await asyncio.to_thread(wait)
        except Exception as error:
            # Kernels may still be in flight, so the slots are left for the daemon to quarantine.
            log.exception("The encoder failed")
            self._writer.break_down(f"the encoder failed: {error}")
            for waiting in work.values():
                waiting.finish(ConnectionError(self._writer.broken.result()))
            return
        self.stats.batches += 1
        self.stats.windows += len(work)
        self.stats.tail_windows += sum(not waiting.shape.exact for waiting in work.values())
        contents = []
        for attachment, waiting in work.items():
            content = cache_pb2.EXACT if waiting.shape.exact else cache_pb2.APPROXIMATE
            contents.append(cache_pb2.EMPTY if attachment.revoked else content)
            self._writer.detach(attachment, contents[-1], waiting.shape.length)
        await self._writer.sync()  # Or the decoder could attach before the length is known.
        for content, (attachment, waiting) in zip(contents, work.items(), strict=True):
            waiting.finish(content or self._writer.dropped(attachment.generation))

    def _launch(self, work: dict[Attachment, _Waiting], pause: Pause) -> Callable[[], None]:
        """Returns a function that waits until the slots are written."""
        if good := [attachment for attachment in work if not attachment.revoked]:
            windows = [work[attachment].window for attachment in good]

            def pause_if_wanted() -> None:
                # The daemon kills a writer that holds a revoked slot for long.
                if not any(attachment.revoked for attachment in good):
                    pause()

            self._runner.launch(windows, [each.cross_slot for each in good], pause_if_wanted)
        return self._runner.runtime.record_event()
