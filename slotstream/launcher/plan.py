"""Decides which replicas share a device. Plain integers: no Ray."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from model_runtime.config import ReplicaConfig


@dataclass(frozen=True)
class PlannedReplica:
    name: str
    config: ReplicaConfig
    # A bundle is one GPU, or a share of one machine's cores.
    bundle: int


@dataclass(frozen=True)
class PlacementPlan:
    replicas: tuple[PlannedReplica, ...]
    # What each bundle reserves in Ray.
    resources: dict[str, float]

    @property
    def bundles(self) -> int:
        return 1 + max(replica.bundle for replica in self.replicas)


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


def share_out(
    replica: PlannedReplica, on_node: Sequence[PlannedReplica], cores: int
) -> ReplicaConfig:
    """Gives a replica its part of a node with `cores`, on which the replicas `on_node` run."""
    config = replica.config
    on_device = [other for other in on_node if other.bundle == replica.bundle]
    # The models of one bundle use the same threads, so that one gets all when the other is idle.
    bundles = len({other.bundle for other in on_node})
    return replace(
        config,
        memory_share=1 / len(on_device if config.device == "cuda" else on_node),
        threads=config.threads or max(1, cores // bundles),
    )
