"""Runs workers in this process: in the caller's event loop, with a thread for each model half."""

import asyncio
import contextlib
import importlib
import logging
from collections.abc import AsyncIterator
from typing import Any

from model_runtime.config import StartupError
from model_runtime.machine import usable_cores
from slotstream.launcher.executors import WorkerLost
from slotstream.launcher.plan import Place, PlacementPlan, PlannedReplica, place_on
from slotstream.launcher.workers import ROLES, Role

logger = logging.getLogger(__name__)


class LocalHandle:
    """Calls a worker of this process."""

    def __init__(self, worker: object, title: str) -> None:
        self.title = title
        self._worker = worker

    async def call(self, method: str, *arguments: Any) -> Any:
        try:
            return await getattr(self._worker, method)(*arguments)
        except StartupError as error:
            raise WorkerLost(str(error)) from error
        except Exception as error:
            logger.exception("%s failed", self.title)
            raise WorkerLost(f"{self.title} failed: {error!r}") from error


class ThreadExecutor:
    """Serves on `host`, and changes nothing else about this process.

    A thread cannot be killed, so a replica with a hung one stays unready until it returns.
    """

    def __init__(self, plan: PlacementPlan, host: str) -> None:
        self.plan = plan
        self._host = host
        self._warm_ups = _OneReplicaAtATime()
        for role in ROLES:  # Now, because imports that race in threads can see half a module.
            importlib.import_module(role.module)

    async def locate(self, replica: PlannedReplica) -> Place:
        return place_on(replica, self.plan.replicas, "local", self._host, usable_cores())

    @contextlib.asynccontextmanager
    async def spawn(
        self, kind: Role, name: str, title: str, place: Place
    ) -> AsyncIterator[LocalHandle]:
        worker = kind()
        try:
            yield _ServiceHandle(worker, title, self._warm_ups, place)
        finally:
            await worker.stop()


class _OneReplicaAtATime:
    """Tracing and CUDA graph capture are state of a whole process, which a neighbour would break.

    A replica's own services warm up together, because its decoder waits for its encoder.
    """

    def __init__(self) -> None:
        self._warming: list[Place] = []
        self._idle = asyncio.Event()

    @contextlib.asynccontextmanager
    async def turn(self, place: Place) -> AsyncIterator[None]:
        while self._warming and place not in self._warming:
            await self._idle.wait()
        self._warming.append(place)
        self._idle.clear()
        try:
            yield
        finally:
            self._warming.pop()
            if not self._warming:
                self._idle.set()


class _ServiceHandle(LocalHandle):
    def __init__(
        self, worker: object, title: str, warm_ups: _OneReplicaAtATime, place: Place
    ) -> None:
        super().__init__(worker, title)
        self._warm_ups = warm_ups
        self._place = place

    async def call(self, method: str, *arguments: Any) -> Any:
        async with self._warm_ups.turn(self._place) if method == "start" else _AT_ONCE:
            return await super().call(method, *arguments)


_AT_ONCE = contextlib.nullcontext()
