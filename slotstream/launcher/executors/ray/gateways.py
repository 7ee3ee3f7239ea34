"""The gateways of a detached service: actors, each on a node of its own."""

import asyncio
import contextlib
import importlib
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from slotstream.gateway.cluster.directory import ReplicaRecord
from slotstream.launcher.executors import WorkerLost
from slotstream.launcher.executors.ray.executor import NORMAL_PRIORITY, ActorHandle, running_actor
from slotstream.launcher.supervisor import Supervised, first_of, probe_until_hung
from slotstream.settings import Settings

if TYPE_CHECKING:
    from slotstream.gateway.server import RunningGateway

logger = logging.getLogger(__name__)


class GatewayWorker:
    def __init__(self, settings: Settings, token: str, name: str) -> None:
        self._arguments = settings, token
        self._name = name
        self._starting: asyncio.Task[RunningGateway] | None = None

    async def start(self) -> tuple[str, str]:
        """Gives the gRPC and HTTP addresses. A second call gives the first one's result."""
        if self._starting is None:
            server = importlib.import_module("slotstream.gateway.server")
            host = ray.util.get_node_ip_address()
            start = server.start_gateway(*self._arguments, name=self._name, peer_host=host)
            self._starting = asyncio.create_task(start)
        gateway = await self._running()
        return gateway.address, gateway.http_address

    async def node(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    async def outlive(self) -> None:
        """Returns only if the gateway breaks, so the caller hears at once when this actor dies."""
        await asyncio.shield((await self._running()).broken)

    async def publish(self, records: Sequence[ReplicaRecord]) -> None:
        await (await self._running()).directory.publish(records)

    async def wait_ready(self) -> None:
        await (await self._running()).wait_ready()

    async def drain(self) -> None:
        gateway = await self._running()
        await gateway.drain()
        await gateway.stop()

    async def _running(self) -> "RunningGateway":
        assert self._starting is not None
        return await asyncio.shield(self._starting)


class SupervisedGateway(Supervised):
    """Keeps one gateway running, on the node that it had before if that still lives."""

    def __init__(
        self, name: str, settings: Settings, token: str, peers: list["SupervisedGateway"]
    ) -> None:
        super().__init__(name)
        self.node: str | None = None
        self.addresses: tuple[str, str] | None = None
        self._settings = settings
        self._token = token
        self._peers = peers
        self._actor: ActorHandle | None = None  # while it listens

    async def adopt(self) -> None:
        """Learns its node from the actor, if one has outlived the last supervisor."""
        with contextlib.suppress(ValueError, TimeoutError, WorkerLost):
            actor = ActorHandle(await asyncio.to_thread(ray.get_actor, self.name), self.name)
            self.node = await asyncio.wait_for(actor.call("node"), self._settings.hang_seconds)

    async def call(self, method: str, *arguments: Any, seconds: float | None = None) -> None:
        """Calls the gateway, unless it is away or silent: `run` sees to that."""
        if self._actor is not None:
            with contextlib.suppress(WorkerLost, TimeoutError):
                await asyncio.wait_for(self._actor.call(method, *arguments), seconds)

    async def run(self) -> NoReturn:
        while True:
            options = {
                "num_cpus": 0,
                "lifetime": "detached",
                "runtime_env": {"env_vars": NORMAL_PRIORITY},
                "scheduling_strategy": NodeAffinitySchedulingStrategy(
                    await self._wait_for_node(), soft=False
                ),
            }
            arguments = self._settings, self._token, self.name
            async with running_actor(
                GatewayWorker, self.name, self.name, options, *arguments
            ) as actor:
                await self._run_worker(actor)
            await self._back_off()

    async def _wait_for_node(self) -> str:
        while True:
            nodes = await asyncio.to_thread(ray.nodes)
            taken = {peer.node for peer in self._peers if peer is not self}
            hosts = {node["NodeID"]: node["NodeManagerAddress"] for node in nodes if node["Alive"]}
            if self.node not in hosts:
                self.node = next((node for node in hosts if node not in taken), None)
            if self.node is not None:
                self.host, self.waiting = hosts[self.node], False
                return self.node
            if not self.waiting:
                logger.warning("%s waits for a node that has no gateway", self.name)
            self.host, self.waiting = None, True
            await asyncio.sleep(1)

    async def _run_worker(self, actor: ActorHandle) -> None:
        try:
            self.addresses = await actor.call("start")
        except WorkerLost as lost:
            self.failure = str(lost)
            self._failed_starts += 1
            return
        self._actor, self.ready, self.failure, self._failed_starts = actor, True, None, 0
        try:
            hung = probe_until_hung(actor, lambda: actor.call("node"), self._settings.hang_seconds)
            await first_of(actor.call("outlive"), hung)
        except WorkerLost as lost:
            logger.warning("Replacing a worker: %s", lost)
        finally:
            self._actor, self.ready, self.addresses = None, False, None
            self.restarts += 1
