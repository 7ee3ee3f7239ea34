"""Runs a request's pipeline in a task of its own, so that anything can end it at any stage."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable

import grpc

from slotstream.errors import SlotstreamError
from slotstream.gateway.metrics import Metrics
from slotstream.gateway.requests import Request
from slotstream.gateway.statuses import status_of
from slotstream_protos.v1.events_pb2 import Event

log = logging.getLogger(__name__)

# Events that wait for a slow client before the pipeline does.
UNREAD_EVENTS = 256
# A client cancels its call when its own clock says that the deadline has come.
_CLOCK_SLACK = 0.1


class Run:
    """However the task ends, `_end` runs once, and only then does the client learn of it."""

    def __init__(
        self,
        request: Request,
        pipeline: AsyncIterator[Event],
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

    def condemn(self, error: SlotstreamError) -> None:
        """Decides how the request ends. The first cause stands."""
        self.request.error = self.request.error or error

    def stop(self, error: SlotstreamError) -> None:
        self.condemn(error)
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

    async def _pump(self, pipeline: AsyncIterator[Event]) -> Event:
        """Returns Done, which is held back until the request has let go of everything."""
        request = self.request
        done = None
        silent = True
        async with closing(pipeline):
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
        patience = self.request.settings.reader_timeout
        try:
            async with asyncio.timeout(patience if self._room.locked() else None):
                await self._room.acquire()
        except TimeoutError:
            raise SlotstreamError(
                grpc.StatusCode.RESOURCE_EXHAUSTED, f"the client read nothing for {patience:g} s"
            ) from None

    def _end(self, task: asyncio.Task[Event]) -> None:
        request = self.request
        failure = asyncio.CancelledError() if task.cancelled() else task.exception()
        if failure is not None and request.error is None:
            request.error = status_of(failure, f"request {request.id}")
        if self._timer:
            self._timer.cancel()
        request.release_leases()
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


@contextlib.asynccontextmanager
async def closing(events: AsyncIterator[Event]) -> AsyncIterator[None]:
    """`contextlib.aclosing`, for a generator that is typed as an iterator."""
    try:
        yield
    finally:
        if isinstance(events, AsyncGenerator):
            await events.aclose()
