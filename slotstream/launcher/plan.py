"""Decides which replicas share a device, and what each gets of it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from model_runtime.config import ReplicaConfig


@dataclass(frozen=True)
class PlannedReplica:
    name: str
    config: ReplicaConfig
    bundle: int  # one GPU, or a share of one machine's cores


@dataclass(frozen=True)
class PlacementPlan:
    replicas: tuple[PlannedReplica, ...]
    resources: dict[str, float]  # what each bundle reserves in a cluster

    @property
    def bundles(self) -> int:
        return 1 + max(replica.bundle for replica in self.replicas)


@dataclass(frozen=True)
class Place:
    """Where a replica runs."""

    host: str
    bundle: int
    device: str  # names the memory that it uses: a GPU's or a node's
    sharers: int  # replicas on that device, itself included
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
    bundles = [other.bundle for other in on_node]
    threads = replica.config.threads or max(1, cores // len(set(bundles)))
    config, bundle = replace(replica.config, threads=threads), replica.bundle
    if config.device == "cuda":
        return Place(host, bundle, f"{node}/{bundle}", bundles.count(bundle), config)
    return Place(host, bundle, node, len(on_node), config)


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Counts the physical cores that `taskset` and a container's quota leave this process."""
    limits = [psutil.cpu_count(logical=False) or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for names in ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]:  # v2 and v1
        if (cgroup / names[0]).exists():
            quota, period = " ".join((cgroup / name).read_text() for name in names).split()
            if quota.isdecimal():
                limits.append(int(quota) // int(period))
    return max(1, min(limits))
