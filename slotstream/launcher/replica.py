"""Keeps one replica's three workers running."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NoReturn

from slotstream.gateway.cluster.directory import ReplicaRecord
from slotstream.launcher.executors import Executor, WorkerHandle, WorkerLost
from slotstream.launcher.plan import Place, PlannedReplica
from slotstream.launcher.watch import Supervised, first_of, probe_until_hung
from slotstream.launcher.workers import CacheDaemonWorker, DecoderWorker, EncoderWorker, Role
from slotstream_protos.internal.cache_pb2_grpc import CacheStub
from slotstream_protos.internal.decoder_pb2_grpc import DecoderStub
from slotstream_protos.internal.encoder_pb2_grpc import EncoderStub
from slotstream_protos.transport import connect
from slotstream_protos.v1.admin_pb2 import GetStatsRequest

logger = logging.getLogger(__name__)

_STUBS = {CacheDaemonWorker: CacheStub, EncoderWorker: EncoderStub, DecoderWorker: DecoderStub}
_MAX_START_SECONDS = 3600  # Long enough to download and compile a large model.


@dataclass(frozen=True)
class ReplicaContext:
    """What a replica has from its supervisor."""

    executor: Executor
    token: str
    hang_seconds: float
    changed: asyncio.Event  # set when its record changes
    budget: Callable[["SupervisedReplica", Place, int], int]  # its bytes, from those that are free


class SupervisedReplica(Supervised):
    """Replaces a lost encoder or decoder by itself, and a lost cache daemon with both of them."""

    def __init__(self, planned: PlannedReplica, context: ReplicaContext) -> None:
        super().__init__(planned.name)
        self.planned = planned
        self.addresses: dict[Role, str] = {}  # of the services that are warm
        self.place: Place | None = None
        self._context = context
        self._executor = context.executor

    def record(self) -> ReplicaRecord:
        cache, encoder, decoder = (self.addresses.get(role, "") for role in _STUBS)
        model = self.planned.config.name
        return ReplicaRecord(self.name, model, cache, encoder, decoder, self.ready, self.restarts)

    async def run(self) -> NoReturn:
        while True:
            place = self.place = await self._wait_for_room()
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
                self._context.changed.set()

    async def _start(self, role: Role, worker: WorkerHandle, place: Place) -> str:
        config, arguments = place.config, [place.host, self._context.token]
        try:
            async with asyncio.timeout(_MAX_START_SECONDS):
                await worker.call("load")
                if role is CacheDaemonWorker:
                    free = await worker.call("free_memory", config)
                    config = replace(config, memory_bytes=self._context.budget(self, place, free))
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
            self._context.changed.set()

    async def _until_broken(self, worker: WorkerHandle) -> NoReturn:
        raise WorkerLost(f"{worker.title} is broken: {await worker.call('broken')}")

    async def _until_hung(self, role: Role, worker: WorkerHandle, address: str) -> None:
        link = connect(_STUBS[role], address, self._context.token)
        async with contextlib.aclosing(link):

            async def probe() -> None:
                stats = await link.call("GetStats", GetStatsRequest())
                busy = 0 if role is CacheDaemonWorker else stats.current_seconds
                if busy > self.planned.config.work_seconds:
                    raise WorkerLost(f"{worker.title} has been stuck on one job for {busy:.0f} s")

            await probe_until_hung(worker, probe, self._context.hang_seconds)
