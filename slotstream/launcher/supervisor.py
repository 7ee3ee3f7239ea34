"""Keeps a plan's replicas running, and tells the gateways where they are."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NoReturn, Protocol

from model_runtime.config import ReplicaConfig, StartupError
from slotstream.gateway.cluster.directory import ReplicaRecord
from slotstream.launcher.executors.ray.executor import (
    ActorHandle,
    Placement,
    WorkerLost,
    first_of,
    pause_after,
    running_actor,
)
from slotstream.launcher.plan import PlacementPlan, PlannedReplica
from slotstream.launcher.workers import (
    CacheDaemonWorker,
    DecoderWorker,
    EncoderWorker,
    ServiceWorker,
    StartFailed,
)
from slotstream_protos.internal.cache_pb2_grpc import CacheStub
from slotstream_protos.internal.decoder_pb2_grpc import DecoderStub
from slotstream_protos.internal.encoder_pb2_grpc import EncoderStub
from slotstream_protos.transport import open_channel, token_metadata
from slotstream_protos.v1.admin_pb2 import GetStatsRequest

logger = logging.getLogger(__name__)

Role = type[ServiceWorker]

_STUBS: dict[Role, Any] = {
    CacheDaemonWorker: CacheStub,
    EncoderWorker: EncoderStub,
    DecoderWorker: DecoderStub,
}
# Long enough to download and compile a large model.
_MAX_START_SECONDS = 3600


class SupervisedReplica:
    """A writer that is lost is replaced by itself. A lost daemon takes its writers with it."""

    def __init__(
        self,
        planned: PlannedReplica,
        placement: Placement,
        token: str,
        hang_seconds: float,
        changed: asyncio.Event,
    ) -> None:
        self.planned = planned
        self.host: str | None = None
        self.waiting = False  # for Ray to place its bundle
        self.failure: str | None = None  # why a start failed, until the replica is ready
        self.restarts = 0
        self._placement = placement
        self._token = token
        self._hang_seconds = hang_seconds
        self._changed = changed
        self._addresses: dict[Role, str] = {}  # of the services that are warm
        self._daemon_address: asyncio.Future[str] = asyncio.Future()
        self._failed_starts = 0

    @property
    def ready(self) -> bool:
        return len(self._addresses) == len(_STUBS)

    def starting(self) -> list[str]:
        """The roles that are not warm yet."""
        return [role.role for role in _STUBS if role not in self._addresses]

    def record(self) -> ReplicaRecord:
        return ReplicaRecord(
            replica=self.planned.name,
            model=self.planned.config.name,
            cache_address=self._addresses.get(CacheDaemonWorker, ""),
            encoder_address=self._addresses.get(EncoderWorker, ""),
            decoder_address=self._addresses.get(DecoderWorker, ""),
            ready=self.ready,
            restarts=self.restarts,
        )

    async def run(self) -> NoReturn:
        while True:
            host, config = await self._wait_for_room()
            self._daemon_address = asyncio.Future()
            await first_of(
                self._live(CacheDaemonWorker, config, host),
                self._keep_writer(EncoderWorker, config, host),
                self._keep_writer(DecoderWorker, config, host),
                self._until_moved(host),
            )
            await asyncio.sleep(pause_after(self._failed_starts))

    async def _wait_for_room(self) -> tuple[str, ReplicaConfig]:
        while (place := await self._placement.locate(self.planned)) is None:
            if not self.waiting:
                device = "GPU" if self.planned.config.device == "cuda" else "CPU"
                logger.warning("%s waits for a node with a free %s", self.planned.name, device)
            self.host, self.waiting = None, True
            await asyncio.sleep(1)
        self.host, self.waiting = place[0], False
        return place

    async def _until_moved(self, host: str) -> None:
        """Ray may notice a lost node later than we do, when we are already starting there again."""
        while True:
            await asyncio.sleep(2)
            if not self.ready:
                place = await self._placement.locate(self.planned)
                if place is None or place[0] != host:
                    return

    async def _keep_writer(self, role: Role, config: ReplicaConfig, host: str) -> NoReturn:
        while True:
            await self._live(role, config, host)
            await asyncio.sleep(pause_after(self._failed_starts))

    async def _live(self, role: Role, config: ReplicaConfig, host: str) -> None:
        """Runs one actor until it is lost."""
        name = f"{self.planned.name}/{role.__name__}"
        title = f"the {role.role} of {self.planned.name}"
        options = self._placement.actor_options(self.planned, config)
        async with running_actor(role, name, title, options) as actor:
            try:
                address = await self._start(role, actor, config, host)
            except WorkerLost as lost:
                self.failure = str(lost)
                self._failed_starts += 1
                self._changed.set()
                return
            try:
                self._note_started(role, address)
                await first_of(self._until_broken(actor), self._until_hung(role, actor, address))
            except WorkerLost as lost:
                logger.warning("Replacing an actor: %s", lost)
            finally:
                del self._addresses[role]
                self.restarts += 1
                self._changed.set()

    async def _start(self, role: Role, actor: ActorHandle, config: ReplicaConfig, host: str) -> str:
        arguments = [config, host, self._token]
        try:
            async with asyncio.timeout(_MAX_START_SECONDS):
                if role is not CacheDaemonWorker:
                    await actor.call("load")
                    arguments.append(await asyncio.shield(self._daemon_address))
                result = await actor.call("start", self.restarts, *arguments)
        except TimeoutError:
            raise WorkerLost(f"{actor.title} did not start in {_MAX_START_SECONDS} s") from None
        if isinstance(result, StartFailed):
            raise WorkerLost(result.cause)
        self.restarts = max(self.restarts, result.restarts)
        return str(result.address)

    def _note_started(self, role: Role, address: str) -> None:
        self._addresses[role] = address
        if role is CacheDaemonWorker:
            self._daemon_address.set_result(address)
        if self.ready:
            self.failure, self._failed_starts = None, 0
            logger.info("%s is warm", self.planned.name)
            self._changed.set()

    async def _until_broken(self, actor: ActorHandle) -> NoReturn:
        raise WorkerLost(f"{actor.title} is broken: {await actor.call('broken')}")

    async def _until_hung(self, role: Role, actor: ActorHandle, address: str) -> None:
        async with open_channel(address) as channel:
            stub = _STUBS[role](channel)

            async def probe() -> None:
                stats = await stub.GetStats(GetStatsRequest(), metadata=token_metadata(self._token))
                busy = 0 if role is CacheDaemonWorker else stats.current_seconds
                if busy > self.planned.config.work_seconds:
                    raise WorkerLost(f"{actor.title} has been stuck on one job for {busy:.0f} s")

            await actor.probe_until_hung(probe, self._hang_seconds)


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


class Supervisor:
    def __init__(
        self, plan: PlacementPlan, token: str, hang_seconds: float, *, detached: bool
    ) -> None:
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
