"""Takes waiting windows in batches, and writes each only while its lease is good."""

import asyncio
import heapq
import logging
import time
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import TypeAlias

from cache_daemon.writer import Attachment, CacheWriter
from encoder_svc.layers import EncoderInput, EncoderModel
from model_runtime.devices import Runtime
from model_runtime.tasks import Activity
from slotstream_protos.internal import cache_pb2
from slotstream_protos.v1.admin_pb2 import EncoderStats

log = logging.getLogger(__name__)

Content: TypeAlias = cache_pb2.Content.ValueType

# One window already fills a CPU, so a batch there would only delay its first member.
BATCH_LIMIT = {"cpu": 1, "cuda": 16}
# Urgent windows count as having come this much earlier: they go first, yet starve no other.
_HEAD_START_SECONDS = 10


@dataclass(frozen=True, order=True)
class _Waiting:
    turn: float
    lease: cache_pb2.LeaseId = field(compare=False)
    window: EncoderInput = field(compare=False)
    result: asyncio.Future[Content] = field(compare=False)

    def finish(self, outcome: Content | BaseException) -> None:
        if self.result.done():  # The caller has left.
            return
        if isinstance(outcome, BaseException):
            self.result.set_exception(outcome)
        else:
            self.result.set_result(outcome)


class Batcher:
    def __init__(
        self, encoder: EncoderModel, writer: CacheWriter, runtime: Runtime, thread: Executor
    ) -> None:
        self.stats = EncoderStats(cached_tail=encoder.cached_tail)
        self.activity = Activity()
        self._encoder = encoder
        self._writer = writer
        self._runtime = runtime
        self._thread = thread
        self._queue: list[_Waiting] = []  # a heap
        self._arrived = asyncio.Event()

    async def encode(self, lease: cache_pb2.LeaseId, window: EncoderInput, urgent: bool) -> Content:
        self._encoder.check(window)
        turn = time.monotonic() - urgent * _HEAD_START_SECONDS
        waiting = _Waiting(turn, lease, window, asyncio.get_running_loop().create_future())
        heapq.heappush(self._queue, waiting)
        self._arrived.set()
        return await waiting.result

    async def run(self) -> None:
        while await self._arrived.wait():
            if batch := self._take():
                await self._encode_batch(batch)
            else:
                self._arrived.clear()

    def _take(self) -> list[_Waiting]:
        batch: list[_Waiting] = []
        while self._queue and len(batch) < BATCH_LIMIT[self._runtime.device.type]:
            if not (waiting := heapq.heappop(self._queue)).result.done():
                batch.append(waiting)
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
            loop = asyncio.get_running_loop()
            written = await loop.run_in_executor(self._thread, self._compute, work)
        except Exception as error:
            # Kernels may still be in flight, so the slots are left for the daemon to quarantine.
            log.exception("The encoder failed")
            self._writer.break_down(f"the encoder failed: {error}")
            for waiting in work.values():
                waiting.finish(ConnectionError(self._writer.broken.result()))
            return
        for attachment in work:
            self._writer.detach(attachment, *written.get(attachment, (cache_pb2.EMPTY, 0)))
        await self._writer.sync()  # Or the decoder could attach before the length is known.
        for attachment, waiting in work.items():
            content, _ = written.get(attachment, (cache_pb2.EMPTY, 0))
            waiting.finish(content or self._writer.dropped(attachment.generation))

    def _compute(self, work: dict[Attachment, _Waiting]) -> dict[Attachment, tuple[Content, int]]:
        """Returns what each slot that was written now holds, and its length."""
        with self.activity:
            encoded = self._encoder.encode([waiting.window for waiting in work.values()])
            good = {i: attachment for i, attachment in enumerate(work) if not attachment.revoked}
            encoded = encoded.select(list(good))
            if good:
                self._encoder.write(encoded, [each.cross_slot for each in good.values()])
            self._runtime.synchronize()
        self.stats.batches += 1
        self.stats.windows += len(work)
        self.stats.tail_windows += len(work) * (not encoded.exact)
        content = cache_pb2.EXACT if encoded.exact else cache_pb2.APPROXIMATE
        return {each: (content, n) for each, n in zip(good.values(), encoded.lengths, strict=True)}
