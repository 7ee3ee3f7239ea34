"""Runs a plan's replicas, and tells the gateways where they are."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import NoReturn, Protocol

from model_runtime.config import StartupError
from slotstream.gateway.cluster.directory import ReplicaRecord
from slotstream.launcher.placement import Placement
from slotstream.launcher.plan import Plan
from slotstream.launcher.replica import SupervisedReplica
from slotstream.launcher.watch import first_of

logger = logging.getLogger(__name__)

Publish = Callable[[Sequence[ReplicaRecord]], Awaitable[None]]

# Also how soon an emptied Redis knows the replicas again.
_PUBLISH_SECONDS = 1.0
_PROGRESS_SECONDS = 10


class Supervised(Protocol):
    """A replica, or a gateway that runs as an actor."""

    host: str | None
    restarts: int
    waiting: bool  # for a node that has room
    failure: str | None  # why a start failed, until it is ready

    @property
    def ready(self) -> bool: ...


class Replicas:
    def __init__(self, plan: Plan, token: str, hang_seconds: float, *, detached: bool) -> None:
        placement = Placement(plan, detached=detached)
        self._changed = asyncio.Event()
        self.all = [
            SupervisedReplica(planned, placement, token, hang_seconds, self._changed)
            for planned in plan.replicas
        ]

    @property
    def serving(self) -> bool:
        """Whether every model has a ready replica."""
        served = {replica.planned.config.name for replica in self.all if replica.ready}
        return all(replica.planned.config.name in served for replica in self.all)

    async def run(self) -> None:
        """Runs until it is cancelled, and then ends every actor."""
        await first_of(*(replica.run() for replica in self.all))

    async def keep_published(self, publish: Publish) -> NoReturn:
        while True:
            self._changed.clear()
            await publish([replica.record() for replica in self.all])
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _PUBLISH_SECONDS)

    async def wait_warm(self) -> None:
        """Returns once each model is served, and every replica that has room is ready."""
        await first_of(self._until_warm(), self._report_progress())

    async def _until_warm(self) -> None:
        await wait_started(self.all)
        while not self.serving:
            await asyncio.sleep(0.1)
            await wait_started(self.all)

    async def _report_progress(self) -> None:
        for seconds in itertools.count(0, _PROGRESS_SECONDS):
            for replica in self.all:
                if not replica.ready and not replica.waiting:
                    roles = ", ".join(replica.starting())
                    logger.info("Warming up %s: %s (%d s)", replica.planned.name, roles, seconds)
            await asyncio.sleep(_PROGRESS_SECONDS)


async def wait_started(parts: Sequence[Supervised]) -> None:
    """Waits for those that have room. Raises `StartupError` as soon as one fails to start."""
    while not all(part.ready or part.waiting for part in parts):
        for part in parts:
            if part.failure:
                raise StartupError(part.failure)
        await asyncio.sleep(0.05)


async def report_failures(parts: Sequence[Supervised]) -> NoReturn:
    """Once the service is up, a start that fails is tried again, and only logged."""
    reported: set[str] = set()
    while True:
        failures = {part.failure for part in parts if part.failure}
        for failure in failures - reported:
            logger.error("A start failed, and will be tried again: %s", failure)
        reported = failures
        await asyncio.sleep(1)
