"""Runs the engine on a background thread, and carries calls to it from any other."""

import asyncio
import concurrent.futures.thread  # noqa: F401  (registers its exit hook, before we do ours)
import contextlib
import functools
import gc
import logging
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent import futures
from typing import Any

import grpc
from google.protobuf.message import Message

from model_runtime.config import StartupError
from slotstream.client.connection import Call, Connection
from slotstream.errors import SlotstreamError, invalid
from slotstream.gateway.core import Gateway
from slotstream.gateway.requests.results import status_of
from slotstream.launcher.embedded import EmbeddedService
from slotstream.launcher.watch import first_of
from slotstream.library.call import LocalCall, Result, answer, outcome

log = logging.getLogger(__name__)

# Closing waits so long for an encoder pass or a step, which cannot be interrupted.
_CLOSE_SECONDS = 60

_connections: "weakref.WeakSet[LocalConnection]" = weakref.WeakSet()


def _close_all() -> None:
    for connection in list(_connections):
        connection.close()


# Python joins the services' threads before `atexit` runs, so that would be too late. This is the
# hook by which it joins them, and later entries run first.
threading._register_atexit(_close_all)  # type: ignore[attr-defined]


class LocalConnection(Connection):
    """Returns before the engine is warm. Calls wait for that, and raise the cause if it fails."""

    def __init__(
        self, models: Sequence[str], given: Mapping[str, Any], timeout: float | None
    ) -> None:
        try:
            self._service = EmbeddedService(models, given)
        except StartupError as error:
            raise invalid(str(error)) from None
        self.settings = self._service.settings
        self._timeout = timeout
        self._loop = asyncio.new_event_loop()
        self._gateway: futures.Future[Gateway] = futures.Future()
        self._gateway.set_running_or_notify_cancel()  # So that no waiter can cancel it.
        self._closing = asyncio.Event()
        self._closed = False
        self._lock = threading.RLock()  # No call is submitted after the order to close.
        self._calls: set[futures.Future[Any]] = set()
        self._thread = threading.Thread(target=self._run, name="slotstream", daemon=True)
        self._thread.start()
        _connections.add(self)

    def wait_warm(self) -> None:
        """Raises the cause if the start failed. An interrupt, such as Ctrl-C, ends the start."""
        try:
            self._gateway.result()
        except BaseException:
            self.request_close()
            raise

    def request_close(self) -> None:
        """Starts to close, and returns at once. The garbage collector may call it on any thread."""
        with self._lock:
            if not self._closed:
                self._closed = True
                for call in list(self._calls):
                    call.cancel()
                with contextlib.suppress(RuntimeError):  # The start failed, and closed the loop.
                    self._loop.call_soon_threadsafe(self._closing.set)

    def close(self) -> None:
        self.request_close()
        self._thread.join(_CLOSE_SECONDS)
        if self._thread.is_alive():
            log.warning("The engine is closed, but a thread of it is still busy")
        gc.collect()  # The weights and the cache are held in cycles, and a GPU needs them back now.

    def drain(self) -> None:
        seconds = self.settings.drain_timeout
        outcome(self._submit("drain", lambda gateway: gateway.drain(seconds), None))

    def ask(self, method: str, request: Message) -> Any:
        work = functools.partial(answer, method, request)
        return outcome(self._submit(method, work, self._timeout))

    def _stream(self, method: str, messages: Iterator[Any], timeout: float | None) -> Call:
        call = LocalCall(method, messages, timeout, self._loop)
        call.start(self._submit(method, call.run, timeout))
        return call

    def _submit(
        self, name: str, work: Callable[[Gateway], Awaitable[Result]], timeout: float | None
    ) -> futures.Future[Result]:
        async def run() -> Result:
            try:
                async with asyncio.timeout(timeout):
                    return await work(await asyncio.wrap_future(self._gateway))
            except TimeoutError:
                code = grpc.StatusCode.DEADLINE_EXCEEDED
                raise SlotstreamError(code, "the call's deadline passed") from None
            except Exception as error:
                raise status_of(error, name) from None

        with self._lock:
            if self._gateway.done() and not self._closed:
                self._gateway.result()  # Raises what has ended the engine, if anything has.
            if self._closed:
                raise ValueError("the engine is closed")
            if not self._thread.is_alive():
                raise ValueError("an engine does not survive a fork; create it in the child")
            call = asyncio.run_coroutine_threadsafe(run(), self._loop)
            self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        return call

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            try:
                serving = self._service.run(on_warm=self._gateway.set_result)
                runner.run(first_of(serving, self._closing.wait()))
                failure = SlotstreamError(grpc.StatusCode.CANCELLED, "the engine was closed")
            except StartupError as error:
                failure = SlotstreamError(grpc.StatusCode.FAILED_PRECONDITION, str(error))
            except Exception as error:
                failure = status_of(error, "the engine")
            with self._lock:
                # The gateway holds the tokenizers, which a closed engine should not keep.
                if self._gateway.done():
                    self._gateway = futures.Future()
                self._gateway.set_exception(failure)
                waiting = [asyncio.wrap_future(call, loop=self._loop) for call in list(self._calls)]
            runner.run(_settled(waiting))


async def _settled(calls: Sequence[Awaitable[object]]) -> None:
    await asyncio.gather(*calls, return_exceptions=True)
