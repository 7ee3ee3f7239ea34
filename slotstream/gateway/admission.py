"""The bounded set of a gateway's requests."""

import asyncio
import contextlib
import re
import uuid
from collections.abc import AsyncIterator, Iterator

import grpc

from slotstream.errors import SlotstreamError, invalid
from slotstream.gateway.metrics import Metrics
from slotstream.gateway.requests import Request
from slotstream.gateway.runs import Run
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


class Admission:
    def __init__(self, capacity: int, metrics: Metrics) -> None:
        self.runs: dict[str, Run] = {}
        self.draining = False
        self._capacity = capacity
        self._metrics = metrics
        self._reserved = 0
        metrics.running.set_function(lambda: len(self.runs))

    def check_room(self) -> None:
        if self.draining:
            raise SlotstreamError(grpc.StatusCode.UNAVAILABLE, "the server is shutting down")
        if len(self.runs) + self._reserved >= self._capacity:
            self._metrics.refused.inc()
            raise SlotstreamError(
                grpc.StatusCode.RESOURCE_EXHAUSTED,
                f"the queue is full, with {self._capacity} requests; try again shortly",
            )

    @contextlib.contextmanager
    def reserve(self) -> Iterator[None]:
        self.check_room()
        self._reserved += 1
        try:
            yield
        finally:
            self._reserved -= 1

    def start(self, request: Request, pipeline: AsyncIterator[Event]) -> Run:
        if request.id in self.runs:
            raise already_running(request.id)
        run = Run(request, pipeline, self._metrics, on_end=lambda: self.runs.pop(request.id))
        self.runs[request.id] = run
        return run

    async def drain(self, seconds: float) -> None:
        """Takes no more requests, and ends those that have not finished in time."""
        self.draining = True
        await _wait_for_end(list(self.runs.values()), seconds)
        error = SlotstreamError(grpc.StatusCode.UNAVAILABLE, "the server shut down; try again")
        await stop_all(list(self.runs.values()), error)


async def stop_all(runs: list[Run], error: SlotstreamError) -> None:
    for run in runs:
        run.stop(error)
    await _wait_for_end(runs, _CLEAN_UP_SECONDS)


async def _wait_for_end(runs: list[Run], seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            for run in runs:
                await run.ended.wait()
