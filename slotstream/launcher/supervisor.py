"""Keeps a plan's replicas running on an executor, and publishes their addresses."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import replace
from typing import Any, NoReturn, TypeVar

from model_runtime.config import StartupError
from slotstream.gateway.cluster.directory import ReplicaRecord
from slotstream.launcher.executors import Executor, WorkerHandle, WorkerLost
from slotstream.launcher.plan import MemoryBudgets, Place, PlannedReplica
from slotstream.launcher.workers import CacheDaemonWorker, DecoderWorker, EncoderWorker, Role
from slotstream_protos.internal.cache_pb2_grpc import CacheStub
from slotstream_protos.internal.decoder_pb2_grpc import DecoderStub
from slotstream_protos.internal.encoder_pb2_grpc import EncoderStub
from slotstream_protos.transport import CallFailed, connect
from slotstream_protos.v1.admin_pb2 import GetStatsRequest

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
Publish = Callable[[Sequence[ReplicaRecord]], Awaitable[None]]

_STUBS = {CacheDaemonWorker: CacheStub, EncoderWorker: EncoderStub, DecoderWorker: DecoderStub}
_MAX_START_SECONDS = 3600  # Long enough to download and compile a large model.
_PUBLISH_SECONDS = 1.0  # Also how soon an emptied Redis knows the replicas again.
_PROGRESS_SECONDS = 10
# A worker is hung after this many probes in a row. Counting them, rather than time, keeps a
# supervisor that was itself suspended from blaming its workers.
_PROBES = 4


class Supervisor:
    def __init__(self, executor: Executor, token: str, hang_seconds: float) -> None:
        self.executor = executor
        self.token = token
        self.hang_seconds = hang_seconds
        self.budgets = MemoryBudgets()
        self.changed = asyncio.Event()
        self.replicas = [SupervisedReplica(planned, self) for planned in executor.plan.replicas]

    @property
    def serving(self) -> bool:
        """Whether every model has a ready replica."""
        served = {replica.planned.config.name for replica in self.replicas if replica.ready}
        return all(replica.planned.config.name in served for replica in self.replicas)

    async def run(self) -> None:
        """Runs until it is cancelled, and then ends every worker."""
        await first_of(*(replica.run() for replica in self.replicas))

    async def keep_published(self, publish: Publish) -> NoReturn:
        while True:
            self.changed.clear()
            await publish([replica.record() for replica in self.replicas])
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.changed.wait(), _PUBLISH_SECONDS)

    async def wait_warm(self) -> None:
        """Returns once each model is served, and every replica that has room is ready."""
        await first_of(wait_started(self.replicas, lambda: self.serving), self._report_progress())

    async def _report_progress(self) -> None:
        for seconds in itertools.count(0, _PROGRESS_SECONDS):
            for replica in self.replicas:
                if not replica.ready and not replica.waiting:
                    roles = ", ".join(role.role for role in _STUBS if role not in replica.addresses)
                    logger.info("Warming up %s: %s (%d s)", replica.name, roles, seconds)
            await asyncio.sleep(_PROGRESS_SECONDS)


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
        await asyncio.sleep(min(2.0 ** min(self._failed_starts, 6) - 1, 30.0))


class SupervisedReplica(Supervised):
    """Replaces a lost encoder or decoder by itself, and a lost cache daemon with both of them."""

    def __init__(self, planned: PlannedReplica, supervisor: Supervisor) -> None:
        super().__init__(planned.name)
        self.planned = planned
        self.addresses: dict[Role, str] = {}  # of the services that are warm
        self._supervisor = supervisor
        self._executor = supervisor.executor

    def record(self) -> ReplicaRecord:
        cache, encoder, decoder = (self.addresses.get(role, "") for role in _STUBS)
        model = self.planned.config.name
        return ReplicaRecord(self.name, model, cache, encoder, decoder, self.ready, self.restarts)

    async def run(self) -> NoReturn:
        while True:
            place = await self._wait_for_room()
            self._daemon_address: asyncio.Future[str] = asyncio.Future()
            await first_of(
                self._run_worker(CacheDaemonWorker, place),
                self._keep_writer(EncoderWorker, place),
                self._keep_writer(DecoderWorker, place),
                self._until_moved(place.host),
            )
            await self._back_off()

    async def _wait_for_room(self) -> Place:
        while (place := await self._executor.locate(self.planned)) is None:
            if not self.waiting:
                device = "GPU" if self.planned.config.device == "cuda" else "CPU"
                logger.warning("%s waits for a node with a free %s", self.name, device)
            self.host, self.waiting = None, True
            await asyncio.sleep(1)
        self.host, self.waiting = place.host, False
        return place

    async def _until_moved(self, host: str) -> None:
        """Returns if the executor gives up the node on which the replica is starting again."""
        while True:
            await asyncio.sleep(2)
            if not self.ready:
                place = await self._executor.locate(self.planned)
                if place is None or place.host != host:
                    return

    async def _keep_writer(self, role: Role, place: Place) -> NoReturn:
        while True:
            await self._run_worker(role, place)
            await self._back_off()

    async def _run_worker(self, role: Role, place: Place) -> None:
        """Runs one worker until it is lost."""
        name, title = f"{self.name}/{role.__name__}", f"the {role.role} of {self.name}"
        async with self._executor.spawn(role, name, title, place) as worker:
            try:
                address = await self._start(role, worker, place)
            except WorkerLost as lost:
                self.failure = str(lost)
                self._failed_starts += 1
                return
            try:
                self._note_started(role, address)
                await first_of(self._until_broken(worker), self._until_hung(role, worker, address))
            except WorkerLost as lost:
                logger.warning("Replacing a worker: %s", lost)
            finally:
                del self.addresses[role]
                self.ready = False
                self.restarts += 1
                self._supervisor.changed.set()

    async def _start(self, role: Role, worker: WorkerHandle, place: Place) -> str:
        config, arguments = place.config, [place.host, self._supervisor.token]
        try:
            async with asyncio.timeout(_MAX_START_SECONDS):
                await worker.call("load")
                if role is CacheDaemonWorker:
                    free = await worker.call("free_memory", config)
                    config = replace(config, memory_bytes=self._supervisor.budgets.of(place, free))
                else:
                    arguments.append(await asyncio.shield(self._daemon_address))
                address, restarts = await worker.call("start", self.restarts, config, *arguments)
        except TimeoutError:
            raise WorkerLost(f"{worker.title} did not start in {_MAX_START_SECONDS} s") from None
        self.restarts = max(self.restarts, restarts)
        return str(address)

    def _note_started(self, role: Role, address: str) -> None:
        self.addresses[role] = address
        if role is CacheDaemonWorker:
            self._daemon_address.set_result(address)
        if len(self.addresses) == len(_STUBS):
            self.ready, self.failure, self._failed_starts = True, None, 0
            logger.info("%s is warm", self.name)
            self._supervisor.changed.set()

    async def _until_broken(self, worker: WorkerHandle) -> NoReturn:
        raise WorkerLost(f"{worker.title} is broken: {await worker.call('broken')}")

    async def _until_hung(self, role: Role, worker: WorkerHandle, address: str) -> None:
        link = connect(_STUBS[role], address, self._supervisor.token)
        async with contextlib.aclosing(link):

            async def probe() -> None:
                stats = await link.call("GetStats", GetStatsRequest())
                busy = 0 if role is CacheDaemonWorker else stats.current_seconds
                if busy > self.planned.config.work_seconds:
                    raise WorkerLost(f"{worker.title} has been stuck on one job for {busy:.0f} s")

            await probe_until_hung(worker, probe, self._supervisor.hang_seconds)


async def probe_until_hung(
    worker: WorkerHandle, probe: Callable[[], Awaitable[object]], hang_seconds: float
) -> NoReturn:
    period, missed = hang_seconds / _PROBES, 0
    while missed < _PROBES:
        try:
            await asyncio.wait_for(probe(), period)
            missed = 0
        except TimeoutError:
            missed += 1
            continue
        except CallFailed:
            missed += 1
        await asyncio.sleep(period)
    raise WorkerLost(f"{worker.title} has not answered for {hang_seconds:g} s")


async def wait_started(parts: Sequence[Supervised], enough: Callable[[], bool]) -> None:
    """Waits for those that have room. Raises `StartupError` as soon as one fails to start."""
    while not (all(part.ready or part.waiting for part in parts) and enough()):
        for part in parts:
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
