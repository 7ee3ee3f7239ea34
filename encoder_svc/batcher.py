"""Takes waiting windows in batches, and writes each only while its lease is good."""

import asyncio
import bisect
import logging
import time
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import TypeAlias

from cache_daemon.writer import Attachment, CacheWriter
from encoder_svc.layers import EncoderInput, WindowShape
from encoder_svc.runner import EncoderRunner
from model_runtime.tasks import Activity
from slotstream_protos.internal import cache_pb2
from slotstream_protos.v1.admin_pb2 import EncoderStats

log = logging.getLogger(__name__)

Content: TypeAlias = cache_pb2.Content.ValueType

# Urgent windows count as having come this much earlier: they go first, yet starve no other.
_HEAD_START_SECONDS = 10


@dataclass(frozen=True, order=True)
class _Waiting:
    turn: float
    lease: cache_pb2.LeaseId = field(compare=False)
    window: EncoderInput = field(compare=False)
    shape: WindowShape = field(compare=False)
    result: asyncio.Future[Content] = field(compare=False)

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
        self._thread = thread
        self._queue: list[_Waiting] = []  # in turn
        self._arrived = asyncio.Event()

    async def encode(self, lease: cache_pb2.LeaseId, window: EncoderInput, urgent: bool) -> Content:
        turn = time.monotonic() - urgent * _HEAD_START_SECONDS
        result: asyncio.Future[Content] = asyncio.get_running_loop().create_future()
        bisect.insort(
            self._queue, _Waiting(turn, lease, window, self._runner.measure(window), result)
        )
        self._arrived.set()
        return await result

    async def run(self) -> None:
        # A GPU runs one batch while the host prepares the next.
        await asyncio.gather(*(self._work() for _ in range(1 + self._runner.runtime.is_cuda)))

    async def _work(self) -> None:
        while await self._arrived.wait():
            if batch := self._take():
                await self._encode_batch(batch)
            else:
                self._arrived.clear()

    def _take(self) -> list[_Waiting]:
        """Removes the window whose turn it is, and as many of its size as can join it."""
        queue = [waiting for waiting in self._queue if not waiting.result.done()]
        alike = [waiting for waiting in queue if waiting.shape.size == queue[0].shape.size]
        batch = alike[: self._runner.batch_size(len(alike))]
        taken = {waiting.result for waiting in batch}
        self._queue = [waiting for waiting in queue if waiting.result not in taken]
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
                loop = asyncio.get_running_loop()
                wait = await loop.run_in_executor(self._thread, self._launch, work)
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

    def _launch(self, work: dict[Attachment, _Waiting]) -> Callable[[], None]:
        """Returns a function that waits until the slots are written."""
        if good := [attachment for attachment in work if not attachment.revoked]:
            windows = [work[attachment].window for attachment in good]
            self._runner.launch(windows, [attachment.cross_slot for attachment in good])
        return self._runner.runtime.record_event()
