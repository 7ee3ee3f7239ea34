"""The interface of an executor, which decides where workers run. Supervision knows only this."""

from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from slotstream.launcher.plan import Place, PlacementPlan, PlannedReplica
from slotstream.launcher.workers import Role


class WorkerLost(Exception):
    """The worker has to be replaced. The message is a whole line that says why."""


class WorkerHandle(Protocol):
    title: str  # names the worker in messages

    async def call(self, method: str, *arguments: Any) -> Any:
        """Runs a method of the worker. Raises `WorkerLost` if that fails, or the worker dies."""


Spawned = AbstractAsyncContextManager[WorkerHandle]


class Executor(Protocol):
    plan: PlacementPlan

    async def locate(self, replica: PlannedReplica) -> Place | None:
        """Returns where the replica runs, or None while it waits for a device."""

    def spawn(self, kind: Role, name: str, title: str, place: Place) -> Spawned:
        """Starts a worker, with its log relayed to ours, and ends it when the block is left."""
