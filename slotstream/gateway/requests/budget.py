"""What a gateway's requests share and wait for: bytes of media, and threads to decode it."""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from model_runtime.machine import available_memory, usable_cores
from model_runtime.priority import FairQueue, Priority, Ticket

T = TypeVar("T")

_MEDIA_BYTES = 1 << 30
_MOST_THREADS = 32
# Not the default executor, in whose queue a short clip would wait behind long files.
_media_threads = ThreadPoolExecutor(_MOST_THREADS, "media")


@dataclass(eq=False)
class _Claim:
    size: int
    low: bool
    granted: asyncio.Future[None]


class Budget:
    """Units that are taken in turn. A quarter is kept from what has a low priority."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.used = 0
        self.peak = 0
        self._most_low = total * 3 // 4
        self._low = self._spare = 0
        self._waiting = FairQueue[_Claim]()

    async def take(self, size: int, ticket: Ticket, until: contextlib.ExitStack) -> None:
        """Waits for room. What is large counts as low, so that small claims pass it.

        A holder never waits here a second time, so none can wait for ever.
        """
        if size > max(1, self.total // 8):
            ticket = ticket._replace(priority=Priority.LOW)
        low = ticket.priority is Priority.LOW
        claim = _Claim(min(size, self._most_low), low, asyncio.Future())
        self._waiting.add(claim, ticket)
        self._grant()
        try:
            await asyncio.shield(claim.granted)
        except asyncio.CancelledError:
            self._release(claim)
            raise
        until.callback(self._release, claim)

    def take_spare(self, size: int, until: contextlib.ExitStack) -> bool:
        """For what can do without: never waits, and leaves room for the largest claim."""
        if self._spare + size > self.total - self._most_low or self.used + size > self.total:
            return False
        self._count_spare(size)
        until.callback(self._count_spare, -size)
        return True

    def _count_spare(self, size: int) -> None:
        self._spare += size
        self._count(size, low=False)
        self._grant()

    def _release(self, claim: _Claim) -> None:
        if claim in self._waiting:
            self._waiting.remove(claim)
        else:
            self._count(-claim.size, claim.low)
        self._grant()

    def _count(self, size: int, low: bool) -> None:
        self.used, self._low = self.used + size, self._low + size * low
        self.peak = max(self.peak, self.used)

    def _grant(self) -> None:
        def fits(claim: _Claim) -> bool:
            within_share = not claim.low or self._low + claim.size <= self._most_low
            return within_share and self.used + claim.size <= self.total

        while claim := self._waiting.peek(lambda claim: not claim.low or fits(claim)):
            if not fits(claim):
                return
            self._waiting.serve(claim)
            self._count(claim.size, claim.low)
            claim.granted.set_result(None)


class MediaBudgets:
    def __init__(self, memory_bytes: int | None) -> None:
        self.memory = Budget(
            memory_bytes or min(_MEDIA_BYTES, max(available_memory() // 8, 1 << 27))
        )
        # More threads would only take the GIL from the event loop, and the cores from the models.
        self.threads = Budget(min(max(4, 2 * usable_cores()), _MOST_THREADS))


class MediaCalls(contextlib.ExitStack):
    """Makes blocking calls in turn. A thread cannot be cancelled, so it unwinds after the last."""

    def __init__(self, threads: Budget) -> None:
        super().__init__()
        self._threads = threads
        self._call: asyncio.Future[Any] | None = None

    async def run(self, ticket: Ticket, function: Callable[..., T], *arguments: object) -> T:
        await self._threads.take(1, ticket, until=(thread := contextlib.ExitStack()))
        call = asyncio.get_running_loop().run_in_executor(_media_threads, function, *arguments)
        call.add_done_callback(lambda _: thread.close())
        self._call = call
        return await asyncio.shield(call)

    def __exit__(self, *_: object) -> None:
        if self._call and not self._call.done():
            self._call.add_done_callback(self.__exit__)
            return
        if self._call:
            self._call.exception()  # Or else asyncio logs an error that nobody waited for.
        self._call = None  # An error's traceback leads back here, and would keep the media.
        super().__exit__(None, None, None)
