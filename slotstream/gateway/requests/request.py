"""A running request: its place in the queues, and its windows' leases."""

import contextlib
import hashlib
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeVar

from model_runtime.priority import Priority, Ticket
from slotstream.errors import SlotstreamError, invalid
from slotstream.gateway.admin.metrics import Metrics
from slotstream.gateway.auth import Caller
from slotstream.gateway.models import ServedModel
from slotstream.gateway.replicas.client import ReplicaLost
from slotstream.gateway.replicas.lease import ReplicaLease
from slotstream.gateway.replicas.router import Router
from slotstream.gateway.requests.budget import MediaBudgets, MediaCalls
from slotstream.settings import Settings
from slotstream_protos.internal import cache_pb2
from slotstream_protos.v1 import decoding_pb2

log = logging.getLogger(__name__)

Kind = Literal["transcribe", "live", "caption"]

# A window that kills every replica it meets must not go round for ever.
_ATTEMPTS = 4
_LEASE_STATES = ("decoding", "encoding", "queued")
_PRIORITIES = {
    decoding_pb2.PRIORITY_LOW: Priority.LOW,
    decoding_pb2.PRIORITY_NORMAL: Priority.NORMAL,
    decoding_pb2.PRIORITY_HIGH: Priority.HIGH,
}

_Result = TypeVar("_Result")


@dataclass(eq=False)
class Request:
    """A running request, as the speech and vision pipelines and Admin see it."""

    id: str
    kind: Kind
    model: ServedModel
    caller: Caller
    settings: Settings
    _asked_priority: decoding_pb2.Priority.ValueType
    budgets: MediaBudgets
    _router: Router
    _metrics: Metrics

    def __post_init__(self) -> None:
        if self._asked_priority and self._asked_priority not in _PRIORITIES:
            raise invalid(f"priority {self._asked_priority} is none of LOW, NORMAL and HIGH")
        self.admitted_at = time.monotonic()
        self.uploaded_at: float | None = None  # stays None for live audio
        self.live = self.kind == "live"  # A file that arrives as it is recorded becomes so too.
        self.long = False  # a recording of more than one window
        self.stated_seconds: float | None = None  # a recording's length, if its header says it
        self.stages = defaultdict[str, float](float)  # seconds, summed over its windows
        self.tokens = 0
        self.audio_seconds = 0.0
        # Why the request must end, once that is decided. It takes no further lease.
        self.error: SlotstreamError | None = None
        self._leases: set[ReplicaLease] = set()
        self._waits = 0
        self._until_slot = contextlib.ExitStack()
        self._turn_seconds = 0.0  # counts towards its first wait for slots
        self._token_counter = self._metrics.tokens.labels(self.model.name)

    @property
    def age(self) -> float:
        return time.monotonic() - self.admitted_at

    @property
    def state(self) -> str:
        """The state of its most advanced window."""
        states = {lease.state for lease in self._leases} | ({"queued"} if self._waits else set())
        idle = "uploading" if self.uploaded_at is None and not self.live else "reading"
        return next((state for state in _LEASE_STATES if state in states), idle)

    @property
    def ticket(self) -> Ticket:
        usual = Priority.HIGH if self.live else Priority.LOW if self.long else Priority.NORMAL
        return Ticket(_PRIORITIES.get(self._asked_priority, usual), self.caller.client)

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self.stages[name] += time.monotonic() - began

    async def wait_for_turn(self) -> None:
        """Waits until a clip is near enough to a slot of its model to be decoded."""
        began = time.monotonic()
        with self._queued():
            await self.budgets.read_ahead[self.model.name].take(1, self.ticket, self._until_slot)
        self._turn_seconds = time.monotonic() - began

    def end_turn(self) -> None:
        self._until_slot.close()

    async def take_memory(self, size: int, until: contextlib.ExitStack) -> None:
        """Waits for its media's share of the budget. A request does so once."""
        memory = self.budgets.memory
        take = memory.take_for_long if self.long else memory.take_for_brief
        with self._queued():
            await take(size, self.ticket, until)

    async def read_media(
        self, calls: MediaCalls, function: Callable[..., _Result], *arguments: object
    ) -> _Result:
        with self.stage("media"):
            return await calls.run(self.ticket, function, *arguments)

    def count_audio(self, seconds: float) -> None:
        """Notes how much of the recording has been read."""
        self._metrics.audio_seconds.labels(self.model.name).inc(seconds - self.audio_seconds)
        self.audio_seconds = seconds

    def count_fallback(self) -> None:
        self._metrics.fallbacks.labels(self.model.name).inc()

    async def wait_for_model(self) -> None:
        with self._queued():
            await self._router.wait_loaded(self.model)

    async def retrying(self, attempt: Callable[[], Awaitable[_Result]]) -> _Result:
        """Runs a window's work, and runs it again if its replica is lost."""
        for _ in range(_ATTEMPTS - 1):
            try:
                return await attempt()
            except ReplicaLost:
                if self.error:
                    raise
                log.warning("request %s lost a replica; its window runs again", self.id)
                self._metrics.retries.labels(self.model.name).inc()
        return await attempt()

    @contextlib.asynccontextmanager
    async def lease(
        self, media: memoryview, sequences: int = 1, full: bool = False
    ) -> AsyncIterator[ReplicaLease]:
        """Routes the window, and waits for one cross slot and `sequences` self slots."""
        if sequences > (self.model.max_sequences or sequences):
            raise invalid(
                f"the request needs {sequences} sequences at once, "
                f"and {self.model.name} holds {self.model.max_sequences}"
            )
        key = self._media_key(media, full) if self.settings.reuse and not self.live else b""
        await self.wait_for_model()
        queued_at, self._turn_seconds = time.monotonic() - self._turn_seconds, 0.0
        with self._queued():
            replica = await self._router.choose(self.model.name, key, self.settings.replica_timeout)
        if self.error:
            raise self.error
        ticket = cache_pb2.Ticket(**self.ticket._asdict())
        slots = cache_pb2.LeaseRequest(
            request_id=self.id, sequences=sequences, media_key=key, ticket=ticket
        )
        lease = ReplicaLease(replica, slots, media, full, self._count_tokens, self.stage)
        self._leases.add(lease)
        try:
            await lease.wait_for_slots()
            self.end_turn()
            self._metrics.queue_wait.labels(self.model.name).observe(time.monotonic() - queued_at)
            yield lease
        finally:
            self._leases.discard(lease)
            lease.release()

    def release_leases(self) -> None:
        """Frees every slot, so that none outlives the request, whatever was left running."""
        self.end_turn()
        for lease in self._leases:
            lease.release()

    @contextlib.contextmanager
    def _queued(self) -> Iterator[None]:
        self._waits += 1
        try:
            with self.stage("queue"):
                yield
        finally:
            self._waits -= 1

    def _media_key(self, media: memoryview, full: bool) -> bytes:
        digest = hashlib.sha256(repr((self.model.name, self.caller.identity, full)).encode())
        digest.update(media)
        return digest.digest()

    def _count_tokens(self, count: int) -> None:
        self.tokens += count
        self._token_counter.inc(count)
