"""Decides which replicas share a device, and what each gets of it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from model_runtime.config import ReplicaConfig


@dataclass(frozen=True)
class PlannedReplica:
    name: str
    config: ReplicaConfig
    bundle: int  # one GPU, or a share of one machine's cores
    preload: bool = True  # False: its model is only loadable


@dataclass(frozen=True)
class PlacementPlan:
    replicas: tuple[PlannedReplica, ...]
    resources: dict[str, float]  # what each bundle reserves in a cluster
    idle_unload: float | None = None  # seconds
    node_timeout: float = math.inf  # how long a load on demand waits for a node with room

    @property
    def bundles(self) -> int:
        return 1 + max(replica.bundle for replica in self.replicas)


@dataclass(frozen=True)
class Place:
    """Where a replica runs."""

    host: str
    bundle: int
    device: str  # names the memory that it uses: a GPU's or a node's
    sharers: int  # replicas that are loaded on that device at the start
    config: ReplicaConfig  # with its threads


class MemoryBudgets:
    """Splits each device's free memory evenly between its replicas."""

    def __init__(self) -> None:
        self._free: dict[str, int] = {}

    def of(self, place: Place, free_now: int) -> int:
        """Returns a replica's bytes. What its neighbours have taken since does not count twice."""
        self._free[place.device] = max(free_now, self._free.get(place.device, 0))
        return self._free[place.device] // place.sharers


def spread(models: Sequence[tuple[ReplicaConfig, int]], devices: int) -> tuple[PlannedReplica, ...]:
    """Places `count` replicas of each (model, count) on the `devices` that are there now.

    No bundle holds two replicas of one model, and models share a bundle only when no device is
    left. A model with more replicas than there are devices gets further bundles, which wait for
    the cluster to grow; those never hold a replica that would fit now.
    """
    devices = max(devices, 1)
    loads = [0] * devices
    replicas = []
    for config, count in models:
        emptiest = sorted(range(devices), key=loads.__getitem__)[:count]
        for bundle in emptiest:
            loads[bundle] += 1
        for index, bundle in enumerate([*emptiest, *range(devices, count)]):
            replicas.append(PlannedReplica(f"{config.name}/{index}", config, bundle))
    return tuple(replicas)


def place_on(
    replica: PlannedReplica, on_node: Sequence[PlannedReplica], node: str, host: str, cores: int
) -> Place:
    """Gives a replica its part of a node with `cores`, on which the replicas `on_node` run."""
    # The models of one bundle use the same threads, so that one gets all when the other is idle.
    bundles = {r.bundle for r in on_node if r.preload or r.config.name == replica.config.name}
    threads = replica.config.threads or max(1, cores // len(bundles))
    config, bundle = replace(replica.config, threads=threads), replica.bundle
    loaded = [other.bundle for other in on_node if other.preload]
    if config.device == "cuda":
        return Place(host, bundle, f"{node}/{bundle}", loaded.count(bundle), config)
    return Place(host, bundle, node, len(loaded), config)


def choose_nodes(plan: PlacementPlan, room: Mapping[str, int]) -> list[str | None]:
    """Returns each bundle's node, given how many bundles each has room for. None: no room.

    A model's replicas go to different nodes if they can, so that they do not fail together.
    """
    left, chosen = dict(room), list[str | None]()
    for bundle in range(plan.bundles):
        names = {replica.config.name for replica in plan.replicas if replica.bundle == bundle}
        placed = [r for r in plan.replicas if r.bundle < bundle and r.config.name in names]
        twins = [chosen[replica.bundle] for replica in placed]
        ranked = [(twins.count(n), chosen.count(n), -left[n], n) for n in left if left[n] >= 1]
        chosen.append(node := min(ranked)[-1] if ranked else None)
        if node:
            left[node] -= 1
    return chosen
