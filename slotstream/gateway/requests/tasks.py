"""A request's concurrent work: tasks that stream their results."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, Generic, TypeVar

T = TypeVar("T")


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


async def cancel(*tasks: asyncio.Task[Any]) -> None:
    """Returns once the tasks have ended, and so have released their leases."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    for task in tasks:
        drop_cancellation(task)


def drop_cancellation(task: asyncio.Task[Any]) -> None:
    """Frees the media in a cancelled task's frames, which it keeps until its error is raised."""
    if task.cancelled():
        with contextlib.suppress(asyncio.CancelledError):
            task.result()
