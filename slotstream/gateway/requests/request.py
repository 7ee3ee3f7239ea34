"""A request: its windows' leases, and the task that runs it and ends it exactly once."""

import asyncio
import contextlib
import hashlib
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Literal, TypeVar

import grpc

from slotstream.errors import SlotstreamError, invalid
from slotstream.gateway.admin.metrics import Metrics
from slotstream.gateway.auth import Caller
from slotstream.gateway.models import ServedModel
from slotstream.gateway.replicas.client import ReplicaLost
from slotstream.gateway.replicas.lease import ReplicaLease
from slotstream.gateway.replicas.router import Router
from slotstream.gateway.requests.results import status_of
from slotstream.gateway.requests.tasks import MemoryBudget
from slotstream.settings import Settings
from slotstream_protos.internal.cache_pb2 import LeaseRequest
from slotstream_protos.internal.encoder_pb2 import EncodeRequest
from slotstream_protos.v1.events_pb2 import Event

log = logging.getLogger(__name__)

Kind = Literal["transcribe", "live", "caption"]

# A window that kills every replica it meets must not go round for ever.
_ATTEMPTS = 4
_LEASE_STATES = ("decoding", "encoding", "queued")
# Events that wait for a slow client before the pipeline does.
UNREAD_EVENTS = 256
# A client cancels its call when its own clock says that the deadline has come.
_CLOCK_SLACK = 0.1
_AT_ONCE = contextlib.nullcontext()

_Result = TypeVar("_Result")


@dataclass(eq=False)
class Request:
    """A running request, as the speech and vision pipelines and Admin see it."""

    id: str
    kind: Kind
    model: ServedModel
    caller: Caller
    settings: Settings
    memory: MemoryBudget
    _router: Router
    _metrics: Metrics

    def __post_init__(self) -> None:
        self.admitted_at = time.monotonic()
        self.uploaded_at: float | None = None  # stays None for live audio
        self.live = self.kind == "live"  # A file that arrives as it is recorded becomes so too.
        self.tokens = 0
        self.audio_seconds = 0.0
        # Why the request must end, once that is decided. It takes no further lease.
        self.error: SlotstreamError | None = None
        self._leases: set[ReplicaLease] = set()
        self._unrouted = 0
        self._token_counter = self._metrics.tokens.labels(self.model.name)

    @property
    def age(self) -> float:
        return time.monotonic() - self.admitted_at

    @property
    def state(self) -> str:
        """The state of its most advanced window."""
        states = {lease.state for lease in self._leases} | ({"queued"} if self._unrouted else set())
        idle = "uploading" if self.uploaded_at is None and not self.live else "reading"
        return next((state for state in _LEASE_STATES if state in states), idle)

    def count_audio(self, seconds: float) -> None:
        """Notes how much of the recording has been read."""
        self._metrics.audio_seconds.labels(self.model.name).inc(seconds - self.audio_seconds)
        self.audio_seconds = seconds

    def count_fallback(self) -> None:
        self._metrics.fallbacks.labels(self.model.name).inc()

    async def wait_for_model(self) -> None:
        self._unrouted += 1
        try:
            await self._router.wait_loaded(self.model)
        finally:
            self._unrouted -= 1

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
        self, media: bytes, sequences: int = 1, full: bool = False
    ) -> AsyncIterator[ReplicaLease]:
        """Routes the window, and waits for one cross slot and `sequences` self slots."""
        if sequences > (self.model.max_sequences or sequences):
            raise invalid(
                f"the request needs {sequences} sequences at once, "
                f"and {self.model.name} holds {self.model.max_sequences}"
            )
        key = self._media_key(media, full) if self.settings.reuse and not self.live else b""
        await self.wait_for_model()
        queued_at = time.monotonic()
        self._unrouted += 1
        try:
            replica = await self._router.choose(self.model.name, key, self.settings.replica_timeout)
        finally:
            self._unrouted -= 1
        if self.error:
            raise self.error
        urgent = self.live
        slots = LeaseRequest(request_id=self.id, sequences=sequences, media_key=key, urgent=urgent)
        encode = EncodeRequest(media=media, full=full, urgent=urgent)
        lease = ReplicaLease(replica, slots, encode, self._count_tokens)
        self._leases.add(lease)
        try:
            await lease.wait_for_slots()
            self._metrics.queue_wait.labels(self.model.name).observe(time.monotonic() - queued_at)
            yield lease
        finally:
            self._leases.discard(lease)
            lease.release()

    def release_leases(self) -> None:
        """Frees every slot, so that none outlives the request, whatever was left running."""
        for lease in self._leases:
            lease.release()

    def _media_key(self, media: bytes, full: bool) -> bytes:
        digest = hashlib.sha256(repr((self.model.name, self.caller.identity, full)).encode())
        digest.update(media)
        return digest.digest()

    def _count_tokens(self, count: int) -> None:
        self.tokens += count
        self._token_counter.inc(count)


class RequestTask:
    """Runs a request's pipeline. However it ends, `_end` runs once, before the client is told."""

    def __init__(
        self,
        request: Request,
        pipeline: AsyncGenerator[Event, None],
        metrics: Metrics,
        on_end: Callable[[], object],
    ) -> None:
        self.request = request
        self.ended = asyncio.Event()
        self._metrics = metrics
        self._on_end = on_end
        self._outbox: asyncio.Queue[Event | SlotstreamError] = asyncio.Queue()
        self._room = asyncio.Semaphore(UNREAD_EVENTS)
        self._task = asyncio.create_task(self._pump(pipeline), name=f"request {request.id}")
        self._task.add_done_callback(self._end)
        self._stopping = False
        self._timer: asyncio.TimerHandle | None = None
        if (limit := request.settings.request_timeout) and request.kind != "live":
            message = f"the request took longer than the server's limit of {limit:g} s"
            late = SlotstreamError(grpc.StatusCode.DEADLINE_EXCEEDED, message)
            self._timer = asyncio.get_running_loop().call_later(limit, self.stop, late)
        metrics.started.labels(request.model.name, request.kind).inc()

    def set_error(self, error: SlotstreamError) -> None:
        """Decides how the request ends. The first cause stands."""
        self.request.error = self.request.error or error

    def stop(self, error: SlotstreamError) -> None:
        self.set_error(error)
        if not self._stopping:  # A second cancellation would break off the pipeline's clean-up.
            self._stopping = True
            self._task.cancel()

    async def events(self) -> AsyncGenerator[Event, None]:
        """Ends with Done or an error. A reader that leaves before then cancels the request."""
        try:
            while True:
                event = await self._outbox.get()
                if isinstance(event, SlotstreamError):
                    raise event
                self._room.release()
                yield event
                if event.HasField("done"):
                    return
        finally:
            if not self.ended.is_set():
                self.stop(self._why_the_reader_left())

    def _why_the_reader_left(self) -> SlotstreamError:
        deadline = self.request.caller.deadline
        if deadline is not None and time.monotonic() > deadline - _CLOCK_SLACK:
            return SlotstreamError(grpc.StatusCode.DEADLINE_EXCEEDED, "the call's deadline passed")
        return SlotstreamError(grpc.StatusCode.CANCELLED, "the client cancelled the call")

    async def _pump(self, pipeline: AsyncGenerator[Event, None]) -> Event:
        """Returns Done, which is held back until the request has let go of everything."""
        request = self.request
        done = None
        silent = True
        async with contextlib.aclosing(pipeline):
            async for event in pipeline:
                if event.HasField("done"):
                    done = event
                    continue
                if silent and request.uploaded_at and not event.HasField("started"):
                    silent = False
                    waited = time.monotonic() - request.uploaded_at
                    self._metrics.first_token.labels(request.model.name).observe(waited)
                await self._wait_for_room()
                self._outbox.put_nowait(event)
        assert done is not None, "the pipeline ended without Done"
        return done

    async def _wait_for_room(self) -> None:
        timeout = self.request.settings.reader_timeout
        try:
            async with asyncio.timeout(timeout) if self._room.locked() else _AT_ONCE:
                await self._room.acquire()
        except TimeoutError:
            message = f"the client read nothing for {timeout:g} s"
            raise SlotstreamError(grpc.StatusCode.RESOURCE_EXHAUSTED, message) from None

    def _end(self, task: asyncio.Task[Event]) -> None:
        request = self.request
        failure = asyncio.CancelledError() if task.cancelled() else task.exception()
        if failure is not None and request.error is None:
            request.error = status_of(failure, f"request {request.id}")
        if self._timer:
            self._timer.cancel()
        request.release_leases()
        request.model.used_at = time.monotonic()
        self._on_end()
        error = request.error
        status = error.code.name if error else "OK"
        self._metrics.ended.labels(request.model.name, request.kind, status).inc()
        self._metrics.duration.labels(request.model.name, request.kind).observe(request.age)
        log.info(
            "request %s ended %s: %s on %s, %.3f s, %d tokens%s",
            *(request.id, status, request.kind, request.model.name, request.age, request.tokens),
            f" ({error.message!r})" if error else "",
        )
        # A copy, because raising an error ties it to the frames that it passes through.
        ending = SlotstreamError(error.code, error.message) if error else task.result()
        self._outbox.put_nowait(ending)
        self.ended.set()
