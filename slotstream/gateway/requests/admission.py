"""The bounded set of a gateway's requests."""

import asyncio
import contextlib
import re
import time
import uuid
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator, Sequence
from weakref import WeakSet

import grpc

from model_runtime.tasks import wait_at_most
from slotstream.errors import SlotstreamError, invalid
from slotstream.gateway.admin.metrics import Metrics
from slotstream.gateway.auth import Caller
from slotstream.gateway.requests.request import Kind, Request
from slotstream.gateway.requests.run import RequestTask
from slotstream.gateway.requests.uploads import too_slow
from slotstream.settings import Settings
from slotstream_protos.v1.events_pb2 import Event

# Ids go into logs, headers and command lines as they are.
_REQUEST_ID = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:/@+=-]{0,127}")
_CLEAN_UP_SECONDS = 5.0


def read_request_id(given: str) -> str:
    if given and not _REQUEST_ID.fullmatch(given):
        raise invalid(
            "a request id has up to 128 ASCII letters, digits and _ . : / @ + = -, "
            "and starts with a letter, a digit or _"
        )
    return given or uuid.uuid4().hex[:16]


def already_running(request_id: str) -> SlotstreamError:
    return SlotstreamError(grpc.StatusCode.ALREADY_EXISTS, f"request {request_id} is still running")


class Arrival:
    """A call that holds a place in the queue, and whose options have not come yet."""

    def __init__(self, kind: Kind, caller: Caller, limit: asyncio.Timeout) -> None:
        self.id = f"upload-{uuid.uuid4().hex[:16]}"
        self.kind = kind
        self.caller = caller
        self.error: SlotstreamError | None = None
        self.ended = asyncio.Event()
        self._limit = limit
        self._began = time.monotonic()

    @property
    def age(self) -> float:
        return time.monotonic() - self._began

    def stop(self, error: SlotstreamError) -> None:
        if self.error is None and not self.ended.is_set() and not self._limit.expired():
            self.error = error
            self._limit.reschedule(0)


class Admission:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self.runs: dict[str, RequestTask] = {}
        self.arrivals: set[Arrival] = set()
        self.draining = False
        self._capacity = settings.max_requests
        self._max_sockets = settings.max_sockets
        self._timeout = settings.request_timeout
        self._displaced: WeakSet[Arrival | RequestTask] = WeakSet()  # and yet to end
        self._sockets = 0
        self._metrics = metrics
        metrics.running.set_function(lambda: len(self.runs))
        metrics.arriving.set_function(lambda: len(self.arrivals))

    @contextlib.asynccontextmanager
    async def reserve(self, kind: Kind, caller: Caller) -> AsyncIterator[None]:
        self._make_room(caller)
        limit = asyncio.timeout(self._timeout)
        arrival = Arrival(kind, caller, limit)
        self.arrivals.add(arrival)
        try:
            async with limit:
                yield
        except TimeoutError:
            if not limit.expired():
                raise
            arrival.error = arrival.error or too_slow(self._timeout or 0)
        finally:
            self.arrivals.remove(arrival)
            arrival.ended.set()
        if arrival.error:
            raise arrival.error

    @contextlib.contextmanager
    def open_socket(self) -> Iterator[None]:
        if self._sockets >= self._max_sockets:
            self._metrics.refused.inc()
            message = f"{self._sockets} sockets are open, which is the limit (max_sockets)"
            raise SlotstreamError(grpc.StatusCode.RESOURCE_EXHAUSTED, message)
        self._sockets += 1
        try:
            yield
        finally:
            self._sockets -= 1

    def start(self, request: Request, pipeline: AsyncGenerator[Event, None]) -> RequestTask:
        if request.id in self.runs:
            raise already_running(request.id)
        run = RequestTask(
            request, pipeline, self._metrics, on_end=lambda: self.runs.pop(request.id)
        )
        self.runs[request.id] = run
        return run

    async def drain(self, seconds: float) -> None:
        """Takes no more requests, and ends those that have not finished in time."""
        self.draining = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await _ended(self.arrivals)  # First, because they become runs.
                await _ended(self.runs.values())
        error = SlotstreamError(grpc.StatusCode.UNAVAILABLE, "the server shut down; try again")
        await stop_all([*self.arrivals, *self.runs.values()], error)

    def check_open(self) -> None:
        if self.draining:
            raise SlotstreamError(grpc.StatusCode.UNAVAILABLE, "the server is shutting down")

    def _make_room(self, caller: Caller) -> None:
        self.check_open()
        if len(self.runs) + len(self.arrivals) < self._capacity:
            return
        # Not kept in a variable: gRPC holds on to a refusal's frames, and so would to every call.
        if len(self._held()) < self._capacity:
            return
        self._metrics.refused.inc()
        message = f"the queue is full, with {self._capacity} requests"
        if (displaced := _most_in_excess(self._held(), caller)) is None:
            raise SlotstreamError(
                grpc.StatusCode.RESOURCE_EXHAUSTED, f"{message}; try again shortly"
            )
        self._displaced.add(displaced)
        message += ", and this client held more than its share; try again shortly"
        displaced.stop(SlotstreamError(grpc.StatusCode.RESOURCE_EXHAUSTED, message))

    def _held(self) -> list[Arrival | RequestTask]:
        calls: list[Arrival | RequestTask] = [*self.runs.values(), *self.arrivals]
        return [call for call in calls if call not in self._displaced]


def _most_in_excess(
    held: Sequence[Arrival | RequestTask], caller: Caller
) -> Arrival | RequestTask | None:
    """Returns the newest call without text, of a client that holds two more than this one."""
    counts = Counter(call.caller.client for call in held)
    unanswered = (call for call in held if isinstance(call, Arrival) or not call.request.tokens)
    excess = (c for c in unanswered if counts[c.caller.client] >= counts[caller.client] + 2)
    return max(excess, key=lambda c: (counts[c.caller.client], c.caller.arrived_at), default=None)


async def stop_all(calls: Sequence[Arrival | RequestTask], error: SlotstreamError) -> None:
    for call in calls:
        call.stop(error)
    await wait_at_most(_CLEAN_UP_SECONDS, _ended(calls))


async def _ended(calls: Iterable[Arrival | RequestTask]) -> None:
    for call in list(calls):
        await call.ended.wait()
