"""Reserves a plan's bundles in Ray, and puts actors in them."""

import asyncio
import time
from typing import Any

import ray
from ray.util import get_placement_group, placement_group, placement_group_table
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from model_runtime.config import PROCESS_ENVIRONMENT, ReplicaConfig
from slotstream.launcher.plan import Plan, PlannedReplica, share_out

BUNDLE_PREFIX = "slotstream-bundle-"
# Ray would run an actor at niceness 15, where any other busy program starves it.
NORMAL_PRIORITY = {"RAY_worker_niceness": "0"}
# Any fraction pins an actor to its bundle's GPU. Memory is divided by `memory_share`.
_GPU_FRACTION = 0.001
# How long Ray gets to place the bundles that fit, before the others count as waiting.
_SETTLE_SECONDS = 3.0


class Placement:
    """Each bundle is a placement group of its own, so that one that waits holds up no other."""

    def __init__(self, plan: Plan, *, detached: bool) -> None:
        self._plan = plan
        self._lifetime = "detached" if detached else None
        self._groups = [self._reserve(bundle) for bundle in range(plan.bundles)]
        deadline = time.monotonic() + _SETTLE_SECONDS
        while None in self._nodes() and time.monotonic() < deadline:
            time.sleep(0.02)

    def actor_options(self, replica: PlannedReplica, config: ReplicaConfig) -> dict[str, Any]:
        group = self._groups[replica.bundle]
        # Ray would leave an actor one thread.
        threads = {"OMP_NUM_THREADS": str(config.threads)}
        return {
            "runtime_env": {"env_vars": PROCESS_ENVIRONMENT | NORMAL_PRIORITY | threads},
            "num_cpus": 0,
            "num_gpus": _GPU_FRACTION if "GPU" in self._plan.resources else 0,
            "scheduling_strategy": PlacementGroupSchedulingStrategy(group, 0),
            "lifetime": self._lifetime,
        }

    async def locate(self, replica: PlannedReplica) -> tuple[str, ReplicaConfig] | None:
        """The replica's host and its share of that node, or None while its bundle waits."""
        nodes = await asyncio.to_thread(self._nodes)
        here = nodes[replica.bundle]
        for node in await asyncio.to_thread(ray.nodes):
            if node["NodeID"] == here and node["Alive"]:
                on_node = [other for other in self._plan.replicas if nodes[other.bundle] == here]
                cores = int(node["Resources"].get("CPU", 1))
                return node["NodeManagerAddress"], share_out(replica, on_node, cores)
        return None

    def _reserve(self, bundle: int) -> Any:
        name = f"{BUNDLE_PREFIX}{bundle}"
        try:
            return get_placement_group(name)  # A restarted supervisor finds it in place.
        except ValueError:
            return placement_group(
                [self._plan.resources], strategy="SPREAD", name=name, lifetime=self._lifetime
            )

    def _nodes(self) -> list[str | None]:
        tables = [placement_group_table(group) for group in self._groups]
        return [
            table["bundles_to_node_id"][0] if table["state"] == "CREATED" else None
            for table in tables
        ]
