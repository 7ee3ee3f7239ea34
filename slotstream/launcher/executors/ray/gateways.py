"""The gateways of a detached service: actors, each on a node of its own."""

import asyncio
import contextlib
import logging
from typing import NoReturn

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from slotstream.launcher.executors import WorkerLost
from slotstream.launcher.executors.ray.executor import ActorHandle, running_actor, runtime_env
from slotstream.launcher.gateways import GatewayWorker, SupervisedGateway
from slotstream.settings import Settings

logger = logging.getLogger(__name__)


class NodeGateway(SupervisedGateway):
    """Keeps one gateway running, on the node that it had before if that still lives."""

    def __init__(
        self, name: str, settings: Settings, token: str, peers: list["NodeGateway"]
    ) -> None:
        super().__init__(name, settings, token)
        self.node: str | None = None
        self._peers = peers

    async def adopt(self) -> None:
        """Learns its node from the actor, if one has outlived the last supervisor."""
        with contextlib.suppress(ValueError, TimeoutError, WorkerLost):
            actor = ActorHandle(await asyncio.to_thread(ray.get_actor, self.name), self.name)
            async with asyncio.timeout(self._settings.hang_seconds):
                self.node = await actor.call("node")

    async def run(self) -> NoReturn:
        while True:
            options = {
                "num_cpus": 0,
                "lifetime": "detached",
                "runtime_env": runtime_env({}),
                "scheduling_strategy": NodeAffinitySchedulingStrategy(
                    await self._wait_for_node(), soft=False
                ),
            }
            arguments = self._settings, self._token, self.name, self.host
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
