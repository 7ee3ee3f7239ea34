"""What replicas and gateways share under supervision: their state, and ways to wait on it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, NoReturn, TypeVar

from model_runtime.config import StartupError
from slotstream.launcher.executors import WorkerHandle, WorkerLost
from slotstream_protos.transport import CallFailed

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

# A worker is hung after this many probes in a row. Counting them, rather than time, keeps a
# supervisor that was itself suspended from blaming its workers.
_PROBES = 4


class Supervised:
    """The state of a replica, or of a gateway that runs in a worker."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.host: str | None = None
        self.ready = False
        self.waiting = False  # for a node that has room
        self.failure: str | None = None  # why a start failed, until it is ready
        self.restarts = 0
        self._failed_starts = 0  # in a row

    async def _back_off(self) -> None:
        # A worker's clean-up can swallow a cancellation, and its loop must end all the same.
        if (task := asyncio.current_task()) and task.cancelling():
            raise asyncio.CancelledError
        await asyncio.sleep(min(2.0 ** min(self._failed_starts, 6) - 1, 30.0))


async def probe_until_hung(
    worker: WorkerHandle, probe: Callable[[], Awaitable[object]], hang_seconds: float
) -> NoReturn:
    period, missed = hang_seconds / _PROBES, 0
    while missed < _PROBES:
        try:
            async with asyncio.timeout(period):
                await probe()
            missed = 0
        except TimeoutError:
            missed += 1
            continue
        except CallFailed:
            missed += 1
        await asyncio.sleep(period)
    raise WorkerLost(f"{worker.title} has not answered for {hang_seconds:g} s")


async def wait_started(
    parts: Callable[[], Sequence[Supervised]], enough: Callable[[], bool]
) -> None:
    """Waits for those that have room. Raises `StartupError` as soon as one fails to start."""
    while not (all(part.ready or part.waiting for part in parts()) and enough()):
        for part in parts():
            if part.failure and not part.waiting:
                raise StartupError(part.failure)
        await asyncio.sleep(0.05)


async def report_failures(parts: Sequence[Supervised]) -> NoReturn:
    """Logs each start that fails once the service is up, when it is only tried again."""
    reported: set[str] = set()
    while True:
        failures = {part.failure for part in parts if part.failure}
        for failure in failures - reported:
            logger.error("A start failed, and will be tried again: %s", failure)
        reported = failures
        await asyncio.sleep(1)


async def first_of(*coroutines: Coroutine[Any, Any, Result]) -> Result:
    """Ends as the first of them does, once the others have been cancelled."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return min(done, key=tasks.index).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
