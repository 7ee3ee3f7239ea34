"""A request's concurrent work: tasks that stream their results, and media in threads."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

T = TypeVar("T")

# For all the media that a gateway decodes at once.
_MEDIA_BYTES = 1 << 30
# Not the default executor, whose few threads would let slow files hold up everything else.
_media_threads = ThreadPoolExecutor(64, "media")


class StreamingTask(Generic[T]):
    """Runs `work(send)` at once. It never waits for its reader, so a slow one holds no slot."""

    def __init__(self, work: Callable[[Callable[[T], None]], Coroutine[None, None, None]]) -> None:
        self._results: asyncio.Queue[T | None] = asyncio.Queue()
        self.responded = asyncio.Event()  # it has sent something, or has ended
        self.task = asyncio.create_task(work(self._send))
        self.task.add_done_callback(lambda _: self._send(None))

    async def results(self) -> AsyncIterator[T]:
        """What it sent, in order, and then the error that ended it, if one did."""
        while (result := await self._results.get()) is not None:
            yield result
        self.task.result()

    def _send(self, result: T | None) -> None:
        self._results.put_nowait(result)
        self.responded.set()


class MemoryBudget:
    """Bytes that requests wait for. None takes over three quarters, so that small ones pass it."""

    def __init__(self) -> None:
        self._free = _MEDIA_BYTES
        self._returned = asyncio.Event()

    async def take(self, size: int, until: contextlib.ExitStack) -> None:
        size = min(size, _MEDIA_BYTES * 3 // 4)
        while size > self._free:
            self._returned.clear()
            await self._returned.wait()
        self._free -= size
        until.callback(self._give_back, size)

    def _give_back(self, size: int) -> None:
        self._free += size
        self._returned.set()


class MediaCalls(contextlib.ExitStack):
    """Makes blocking calls in turn. A thread cannot be cancelled, so it unwinds after the last."""

    _call: asyncio.Future[Any] | None = None

    async def run(self, function: Callable[..., T], *arguments: object) -> T:
        call = asyncio.get_running_loop().run_in_executor(_media_threads, function, *arguments)
        self._call = call
        return await asyncio.shield(call)

    def __exit__(self, *_: object) -> None:
        if self._call and not self._call.done():
            self._call.add_done_callback(self.__exit__)
            return
        if self._call:
            self._call.exception()  # Or else asyncio logs an error that nobody waited for.
        super().__exit__(None, None, None)


async def cancel(*tasks: asyncio.Task[Any]) -> None:
    """Returns once the tasks have ended, and so have released their leases."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
