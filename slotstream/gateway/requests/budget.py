"""What a gateway's requests share and wait for: bytes of media, and threads to decode it."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import grpc

from model_runtime.machine import available_memory, usable_cores
from model_runtime.priority import FairQueue, Priority, Ticket
from slotstream.errors import SlotstreamError

T = TypeVar("T")

_MEDIA_BYTES = 1 << 30
_MOST_THREADS = 32
_READ_AHEAD = 32  # clips
# Not the default executor, in whose queue a short clip would wait behind long files.
_media_threads = ThreadPoolExecutor(_MOST_THREADS, "media")


@dataclass(eq=False)
class _Claim:
    size: int
    ticket: Ticket
    granted: asyncio.Future[None]


class Budget:
    """Units that are taken in turn. A priority and those below it hold at most its share."""

    def __init__(self, total: int, normal: float = 1.0, low: float = 0.75) -> None:
        self.total = total
        self.peak = 0
        self._most = [total, int(total * normal), int(total * low)]  # by priority
        self._held = [0 for _ in Priority]
        self._claims: dict[_Claim, None] = {}  # granted or waiting
        self._waiting = FairQueue[_Claim]()

    @property
    def used(self) -> int:
        return sum(self._held)

    def has_claim_of(self, client: str) -> bool:
        return any(claim.ticket.client == client for claim in self._claims)

    async def take(self, size: int, ticket: Ticket, until: contextlib.ExitStack) -> None:
        """Waits for room. What is larger than its share takes all of that."""
        claim = _Claim(min(size, self._most[ticket.priority]), ticket, asyncio.Future())
        self._claims[claim] = None
        self._waiting.add(claim, ticket)
        self._grant()
        try:
            await asyncio.shield(claim.granted)
        except asyncio.CancelledError:
            self._release(claim)
            raise
        until.callback(self._release, claim)

    def take_now(self, size: int, until: contextlib.ExitStack) -> bool:
        """Goes ahead of all that wait, or returns False if there is no room."""
        if self.used + size > self.total:
            return False
        self._count(size, Priority.HIGH)
        until.callback(self._grant)
        until.callback(self._count, -size, Priority.HIGH)
        return True

    def _release(self, claim: _Claim) -> None:
        del self._claims[claim]
        if claim in self._waiting:
            self._waiting.remove(claim)
        else:
            self._count(-claim.size, claim.ticket.priority)
        self._grant()

    def _count(self, size: int, priority: Priority) -> None:
        self._held[priority] += size
        self.peak = max(self.peak, self.used)

    def _grant(self) -> None:
        def within_share(claim: _Claim) -> bool:
            shares = range(Priority.NORMAL, claim.ticket.priority + 1)
            return all(sum(self._held[p:]) + claim.size <= self._most[p] for p in shares)

        while (claim := self._waiting.peek(within_share)) and self.used + claim.size <= self.total:
            self._waiting.serve(claim)
            self._count(claim.size, claim.ticket.priority)
            claim.granted.set_result(None)


class MediaMemory:
    """The bytes of `media_memory`, in parts, so that nothing short waits for something long to end.

    A request waits for one part, once, and so none can wait for ever.
    """

    def __init__(self, total: int | None) -> None:
        total = total or min(_MEDIA_BYTES, max(available_memory() // 8, 1 << 28))
        self.lasting = Budget(total // 2, normal=0.75, low=0.5)  # long recordings, and live audio
        self.brief = Budget(total * 7 // 16)  # clips, images and messages
        self.uploads = Budget(total // 16)  # small ones, which a file can take instead
        self._parts = self.lasting, self.brief, self.uploads

    @property
    def used(self) -> int:
        return sum(part.used for part in self._parts)

    async def take_for_brief(self, size: int, ticket: Ticket, until: contextlib.ExitStack) -> None:
        """What is large counts as low, so that small claims pass it."""
        large = size > self.brief.total // 4
        await self.brief.take(
            size, ticket._replace(priority=Priority.LOW) if large else ticket, until
        )

    async def take_for_long(self, size: int, ticket: Ticket, until: contextlib.ExitStack) -> None:
        """A client's first recording has room beyond what another's many can take."""
        first = ticket.priority is Priority.HIGH or not self.lasting.has_claim_of(ticket.client)
        ticket = ticket._replace(priority=Priority.NORMAL if first else Priority.LOW)
        await self.lasting.take(size, ticket, until)

    def take_for_live(self, size: int, until: contextlib.ExitStack) -> None:
        if not self.lasting.take_now(size, until):
            message = "the memory for live audio is full (media_memory); try again shortly"
            raise SlotstreamError(grpc.StatusCode.RESOURCE_EXHAUSTED, message)

    def burst_has_ended(self, least: int) -> bool:
        """True once, after at least so many bytes were held and most have been given back."""
        if sum(part.peak for part in self._parts) < max(least, 8 * self.used):
            return False
        for part in self._parts:
            part.peak = part.used
        return True


class MediaBudgets:
    def __init__(self, memory_bytes: int | None) -> None:
        self.memory = MediaMemory(memory_bytes)
        # More threads would only take the GIL from the event loop, and the cores from the models.
        self.threads = Budget(min(max(4, 2 * usable_cores()), _MOST_THREADS))
        # For each model, the clips that are decoded before they have a slot. Decoding all of a
        # flood at once would gain nothing, and would hold up the refusal of its excess.
        self.read_ahead = defaultdict[str, Budget](lambda: Budget(_READ_AHEAD, 0.75, 0.5))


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
