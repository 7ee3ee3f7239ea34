"""The library's front end: turns the messages of a client's call into a request of the gateway."""

import asyncio
import contextlib
import queue
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent import futures
from dataclasses import replace
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from slotstream.client.messages import read_event
from slotstream.client.results import Event
from slotstream.errors import SlotstreamError
from slotstream.gateway.auth import Caller
from slotstream.gateway.core import Gateway
from slotstream_protos.v1 import events_pb2

Result = TypeVar("Result")

_UNREAD_EVENTS = 16


async def answer(method: str, request: Any, gateway: Gateway) -> Message:
    """Returns the response of a Models or Admin call."""
    if method == "ListModels":
        return gateway.list_models(request.include_unloaded)
    admin = gateway.admin
    methods: dict[str, Callable[[Any], Awaitable[Message]]] = {
        "ListSlots": admin.list_slots,
        "ListRequests": admin.list_requests,
        "EvictSlots": admin.evict,
        "GetStats": admin.stats,
        "LoadModel": admin.load_model,
        "UnloadModel": admin.unload_model,
    }
    return await methods[method](request)


def outcome(call: futures.Future[Result]) -> Result:
    try:
        return call.result()
    except futures.CancelledError:
        raise SlotstreamError(grpc.StatusCode.CANCELLED, "the call was cancelled") from None


class LocalCall:
    """One request. A task on the engine's loop runs it, and a thread reads the caller's media."""

    def __init__(
        self,
        method: str,
        messages: Iterator[Any],
        timeout: float | None,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self._method = method
        self._messages = messages
        self._caller = Caller(deadline=None if timeout is None else time.monotonic() + timeout)
        self._loop = loop
        # Places for the next message, so that media is read no faster than it is taken.
        self._wanted: queue.SimpleQueue[futures.Future[Any] | None] = queue.SimpleQueue()
        self._events: queue.SimpleQueue[events_pb2.Event | None] = queue.SimpleQueue()
        self._room = asyncio.Semaphore(_UNREAD_EVENTS)
        self._failure: BaseException | None = None  # of the caller's media

    def start(self, running: futures.Future[None]) -> None:
        self._running = running
        running.add_done_callback(lambda _: self._wanted.put(None))
        running.add_done_callback(lambda _: self._events.put(None))
        threading.Thread(target=self._read_media, name="slotstream-media", daemon=True).start()

    def next_event(self) -> Event | None:
        if (message := self._events.get()) is not None:
            with contextlib.suppress(RuntimeError):  # The engine has closed since.
                self._loop.call_soon_threadsafe(self._room.release)
            return read_event(message)
        if self._failure:
            raise self._failure
        return outcome(self._running)

    def cancel(self) -> None:
        self._running.cancel()

    async def run(self, gateway: Gateway) -> None:
        self._caller = replace(
            self._caller, arrived_at=time.monotonic()
        )  # The models are warm now.
        captions = self._method == "StreamingCaption"
        async with gateway.reserve("caption" if captions else "transcribe", self._caller):
            config = (await self._next_message()).config
        caller, chunks = self._caller, self._inputs()
        if captions:
            events = gateway.caption(caller, config.options, chunks, _size(config))
        elif config.HasField("live"):
            events = gateway.transcribe_live(caller, config.options, config.live, chunks)
        else:
            events = gateway.transcribe(caller, config.options, chunks, _size(config.file))
        async with contextlib.aclosing(events):
            async for event in events:
                await self._room.acquire()
                self._events.put(event)

    async def _inputs(self) -> AsyncIterator[Any]:
        while (message := await self._next_message()) is not None:
            yield getattr(message, message.WhichOneof("message"))

    async def _next_message(self) -> Any:
        wanted: futures.Future[Any] = futures.Future()
        self._wanted.put(wanted)
        return await asyncio.wrap_future(wanted)

    def _read_media(self) -> None:
        try:
            for wanted in iter(self._wanted.get, None):
                if wanted.set_running_or_notify_cancel():
                    wanted.set_result(next(self._messages, None))
        except BaseException as failure:
            # The request is cancelled, so that part of a file is never taken for the whole.
            self._failure = failure
            self.cancel()
        finally:
            del self._messages  # Closes the file.


def _size(mode: Any) -> int | None:
    return int(mode.size_bytes) if mode.HasField("size_bytes") else None
