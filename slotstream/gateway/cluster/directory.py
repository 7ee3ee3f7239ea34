"""Where the replicas and the gateways are: in one gateway's memory, or in Redis for a cluster.

Every entry is written again each second or two by whoever owns it, so a directory that was away
or emptied fills by itself. While it is away, writes are dropped and reads give None.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

GATEWAY_SECONDS = 10.0

ModelState = Literal["loaded", "loading", "idle", "unloading", "unloaded"]


class Order(NamedTuple):
    """Whether a model is to be served. Of two, the greater holds."""

    generation: int
    served: bool


@dataclass(frozen=True)
class ModelStatus:
    """The supervisor's word on a model."""

    order: Order
    state: ModelState
    failure: str = ""  # of the last load


@dataclass(frozen=True)
class ModelDemand:
    """A gateway's word on a model."""

    order: Order
    requests: int
    idle_seconds: float  # since its last request ended


LOADED = ModelStatus(Order(0, served=True), "loaded")


@dataclass(frozen=True)
class ReplicaRecord:
    replica: str  # its name, which stays the same through restarts
    model: str
    cache_address: str = ""
    encoder_address: str = ""
    decoder_address: str = ""
    # Gateways give up the windows that they have on a replica that is no longer ready.
    ready: bool = False
    restarts: int = 0
    status: ModelStatus = field(default=LOADED, compare=False)  # of its model


@dataclass(frozen=True)
class GatewayRecord:
    gateway: str
    peer_address: str
    load: dict[str, int] = field(default_factory=dict)  # its windows, by replica
    request_ids: frozenset[str] = frozenset()
    models: dict[str, ModelDemand] = field(default_factory=dict)


class Directory(Protocol):
    async def check(self) -> None:
        """Raises StartupError if the directory cannot be used now."""

    async def publish(self, records: Sequence[ReplicaRecord]) -> None:
        """Replaces the whole list of replicas."""

    async def replicas(self) -> list[ReplicaRecord] | None:
        """None, unlike an empty list, means that nothing is known."""

    async def announce(self, record: GatewayRecord, seconds: float = GATEWAY_SECONDS) -> None:
        """Lists a gateway for so long."""

    async def withdraw(self, gateway: str) -> None: ...

    async def gateways(self) -> list[GatewayRecord] | None: ...

    async def close(self) -> None: ...


async def exchange(
    directory: Directory, records: Sequence[ReplicaRecord]
) -> list[GatewayRecord] | None:
    """The supervisor's side: publishes the replicas, and returns what the gateways report."""
    await directory.publish(records)
    return await directory.gateways()


def open_directory(redis_url: str | None, token: str) -> Directory:
    """Each service has a token of its own, and sees only the entries that were made with it."""
    if not redis_url:
        return MemoryDirectory()
    # Only here, so that one machine needs no Redis installed.
    from slotstream.gateway.cluster.redis_directory import RedisDirectory

    return RedisDirectory(redis_url, token)


class MemoryDirectory:
    def __init__(self) -> None:
        self._replicas: list[ReplicaRecord] | None = None
        self._gateways: dict[str, tuple[GatewayRecord, float]] = {}

    async def check(self) -> None:
        pass

    async def publish(self, records: Sequence[ReplicaRecord]) -> None:
        self._replicas = list(records)

    async def replicas(self) -> list[ReplicaRecord] | None:
        return self._replicas

    async def announce(self, record: GatewayRecord, seconds: float = GATEWAY_SECONDS) -> None:
        self._gateways[record.gateway] = record, time.monotonic() + seconds

    async def withdraw(self, gateway: str) -> None:
        self._gateways.pop(gateway, None)

    async def gateways(self) -> list[GatewayRecord] | None:
        return [record for record, expiry in self._gateways.values() if expiry > time.monotonic()]

    async def close(self) -> None:
        pass
