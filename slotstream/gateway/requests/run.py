"""The task that runs a request, and ends it exactly once."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable

import grpc

from slotstream.errors import SlotstreamError
from slotstream.gateway.admin.metrics import Metrics
from slotstream.gateway.auth import Caller
from slotstream.gateway.requests import journal, uploads
from slotstream.gateway.requests.request import Request
from slotstream.gateway.requests.results import status_of
from slotstream.gateway.requests.tasks import drop_cancellation
from slotstream_protos.v1.events_pb2 import Event

# Events that wait for a slow client before the pipeline does.
UNREAD_EVENTS = 256
# A client cancels its call when its own clock says that the deadline has come.
_CLOCK_SLACK = 0.1
_AT_ONCE = contextlib.nullcontext()


class RequestFailed(SlotstreamError):
    """The end of a request that had started, and so has been logged and counted."""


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
            left = request.caller.arrived_at + limit - time.monotonic()
            self._timer = asyncio.get_running_loop().call_later(
                left, self.stop, uploads.too_slow(limit)
            )
        metrics.started.labels(request.model.name, request.kind).inc()

    @property
    def caller(self) -> Caller:
        return self.request.caller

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
        drop_cancellation(task)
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
        journal.log_end(request)
        # A copy, because raising an error ties it to the frames that it passes through.
        ending = RequestFailed(error.code, error.message) if error else task.result()
        self._outbox.put_nowait(ending)
        self.ended.set()
