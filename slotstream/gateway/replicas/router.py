"""Chooses the replica for each window."""

import asyncio
import zlib
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

import grpc

from slotstream.errors import SlotstreamError
from slotstream.gateway.cluster.directory import ReplicaRecord
from slotstream.gateway.models import ServedModel
from slotstream.gateway.replicas.client import ReplicaClient
from slotstream_protos.v1.admin_pb2 import ReplicaStats

_REMEMBERED_MEDIA = 4096
# Cached media saves one encoder pass, which is not worth waiting behind many more windows.
_CACHED_ADVANTAGE = 4


class Router:
    def __init__(self, models: Iterable[ServedModel], token: str) -> None:
        self._models = {model.name: model for model in models}
        self._token = token
        self._records: list[ReplicaRecord] = []
        self._replicas: dict[ReplicaRecord, ReplicaClient] = {}
        self._changed = asyncio.Event()
        self._last_home: OrderedDict[bytes, str] = OrderedDict()  # replica, by media key
        self._windows = 0
        # The windows of other gateways, by replica.
        self.foreign_load: Counter[str] = Counter()

    async def update(self, records: Sequence[ReplicaRecord]) -> None:
        self._records = list(records)
        for record in records:
            if record.model in self._models:
                self._models[record.model].follow(record.status)
        before = self._replicas
        sound = {record: replica for record, replica in before.items() if not replica.broken}
        self._replicas = {
            record: sound.get(record) or ReplicaClient(record, self._token, self._note_change)
            for record in records
            if record.ready
        }
        for replica in {*before.values()} - {*self._replicas.values()}:
            await replica.close()
        self._note_change()

    async def changed(self) -> None:
        """Returns at the next news of a replica or a model."""
        await self._changed.wait()

    async def wait_loaded(self, model: ServedModel) -> None:
        """A request that waits here counts as demand, which is what loads a dormant model."""
        since = model.order
        while model.dormant and not self.usable(model.name):
            model.check_load(since)
            await self.changed()

    def connected(self, model: str = "") -> list[ReplicaClient]:
        return [r for r in self._replicas.values() if model in ("", r.record.model)]

    def usable(self, model: str) -> list[ReplicaClient]:
        return [replica for replica in self.connected(model) if replica.usable]

    def unready_stats(self) -> list[ReplicaStats]:
        """Returns stats for the replicas that are starting, restarting or waiting for a node."""
        return [
            ReplicaStats(replica=record.replica, model=record.model, restarts=record.restarts)
            for record in self._records
            if not record.ready and record.status.state in ("loaded", "loading")
        ]

    def load(self) -> dict[str, int]:
        return {replica.name: len(replica.holders) for replica in self._replicas.values()}

    async def choose(self, model: str, media_key: bytes, timeout: float) -> ReplicaClient:
        """Returns the least loaded replica, waiting up to `timeout` seconds for one."""
        try:
            async with asyncio.timeout(timeout):
                while not (replicas := self.usable(model)):
                    await self._changed.wait()
        except TimeoutError:
            message = f"{model} has no replica left, and none came back in {timeout:g} s"
            raise SlotstreamError(grpc.StatusCode.UNAVAILABLE, message) from None
        self._windows += 1
        home = self._last_home.pop(media_key, None)
        # Ties go by a hash of the media, so that gateways agree on where to look for it.
        seed = media_key or str(self._windows).encode()

        def rank(replica: ReplicaClient) -> tuple[int, bool, int]:
            load = len(replica.holders) + self.foreign_load[replica.name]
            cached = replica.name == home
            lot = zlib.crc32(seed) * (2 * zlib.crc32(replica.name.encode()) + 1) % (1 << 32)
            return load - cached * _CACHED_ADVANTAGE, not cached, lot

        chosen = min(replicas, key=rank)
        if media_key:
            self._last_home[media_key] = chosen.name
            if len(self._last_home) > _REMEMBERED_MEDIA:
                self._last_home.popitem(last=False)
        return chosen

    def _note_change(self) -> None:
        for model in self._models.values():
            if sizes := [r.stats.cache.self_slots.total for r in self.usable(model.name)]:
                model.max_sequences = min(sizes)
                model.dormant &= model.status.state != "loaded"
        self._changed.set()
        self._changed = asyncio.Event()
