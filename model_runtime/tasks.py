"""A service's background work: tasks whose failure is noticed, and how long it has computed."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine

log = logging.getLogger(__name__)


def spawn(
    work: Coroutine[None, None, object], name: str, on_failure: Callable[[str], object]
) -> asyncio.Task[object]:
    """Starts a task that nobody awaits. If it raises, logs that and passes the cause on."""

    def report(task: asyncio.Task[object]) -> None:
        if not task.cancelled() and (error := task.exception()):
            log.error("%s failed", name, exc_info=error)
            on_failure(f"{name} failed: {error!r}")

    task = asyncio.create_task(work, name=name)
    task.add_done_callback(report)
    return task


async def wait_at_most(seconds: float, work: Awaitable[object]) -> None:
    """Gives up in silence. Unlike Python 3.11's `wait_for`, it never swallows a cancellation."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await work


class Activity:
    """Times pieces of work, which may overlap, for statistics and to tell a hang.

    One thread enters it, and any may read it.
    """

    def __init__(self) -> None:
        self.busy_seconds = 0.0
        self.last_seconds = 0.0
        self._pieces = 0
        self._since: float | None = None

    @property
    def current_seconds(self) -> float:
        since = self._since
        return 0.0 if since is None else time.monotonic() - since

    def __enter__(self) -> None:
        self._pieces += 1
        self._since = self._since or time.monotonic()

    def __exit__(self, *_: object) -> None:
        self.last_seconds = self.current_seconds
        self.busy_seconds += self.last_seconds
        self._pieces -= 1
        self._since = time.monotonic() if self._pieces else None
