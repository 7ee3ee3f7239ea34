"""A gateway's connection to one replica, and what it knows of the replica's health."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import TypeVar

import grpc

from model_runtime.tasks import spawn, wait_at_most
from slotstream.errors import SlotstreamError
from slotstream.gateway.cluster.directory import ReplicaRecord
from slotstream_protos.internal import cache_pb2, decoder_pb2, encoder_pb2
from slotstream_protos.internal.cache_pb2_grpc import CacheStub
from slotstream_protos.internal.decoder_pb2 import DecodeRequest, DecodeResponse
from slotstream_protos.internal.decoder_pb2_grpc import DecoderStub
from slotstream_protos.internal.encoder_pb2_grpc import EncoderStub
from slotstream_protos.transport import CallFailed, connect
from slotstream_protos.v1 import admin_pb2
from slotstream_protos.v1.admin_pb2 import GetStatsRequest, ListSlotsRequest, ReplicaStats

log = logging.getLogger(__name__)

# How long Admin waits for a replica. A probe waits longer: its failure stops the routing.
ANSWER_SECONDS = 3.0
_PROBE_SECONDS = 10.0
_PROBE_INTERVAL = 1.0
_IDLE_INTERVALS = 5

_Answer = TypeVar("_Answer")


class ReplicaLost(SlotstreamError):
    """The window's replica failed. The window may be run again, on a new lease."""

    def __init__(self, replica: str) -> None:
        message = f"replica {replica} failed while it worked on the request; try again"
        super().__init__(grpc.StatusCode.UNAVAILABLE, message)


async def answer(call: Awaitable[_Answer], timeout: float | None = None) -> _Answer | None:
    """Returns the call's response, or None if it fails or takes too long."""
    with contextlib.suppress(CallFailed, TimeoutError):
        async with asyncio.timeout(timeout or ANSWER_SECONDS):
            return await call
    return None


class ReplicaClient:
    """The calls of one replica's three services, over any kind of link. They raise CallFailed.

    It lives for as long as the directory lists the replica as ready at the same addresses.
    """

    def __init__(self, record: ReplicaRecord, token: str, on_change: Callable[[], None]) -> None:
        self.record = record
        self.name = record.replica
        self._cache = connect(CacheStub, record.cache_address, token)
        self._encoder = connect(EncoderStub, record.encoder_address, token)
        self._decoder = connect(DecoderStub, record.decoder_address, token)
        self._links = self._cache, self._encoder, self._decoder
        # A second old at most, or five if idle. `ready`: whether all three services answered.
        self.stats = ReplicaStats(replica=record.replica, model=record.model)
        # One for each lease that this gateway holds or waits for here; it breaks that lease.
        self.holders: set[Callable[[], None]] = set()
        self._on_change = on_change
        self._used = False  # since the last probe
        self._suspected = asyncio.Event()
        self._watcher = spawn(self._watch(), f"the health check of {self.name}", lambda _: None)

    @property
    def broken(self) -> bool:
        """Whether the health check itself has failed. The router then connects anew."""
        return self._watcher.done()

    @property
    def usable(self) -> bool:
        return self.stats.ready and not (self._suspected.is_set() or self.broken)

    def suspect(self) -> None:
        """Routes no window here until the services have answered again."""
        self._suspected.set()

    def lease(self, request: cache_pb2.LeaseRequest) -> AsyncGenerator[cache_pb2.Granted, None]:
        self._used = True
        return self._cache.stream("Lease", request)

    def encode(self, request: encoder_pb2.EncodeRequest) -> Awaitable[encoder_pb2.EncodeResponse]:
        return self._encoder.call("Encode", request)

    def decode(self, request: DecodeRequest) -> AsyncGenerator[DecodeResponse, None]:
        return self._decoder.stream("Decode", request)

    def align(self, request: decoder_pb2.AlignRequest) -> Awaitable[decoder_pb2.Alignment]:
        return self._decoder.call("Align", request)

    def count_tokens(self) -> Awaitable[decoder_pb2.TokenCounts]:
        return self._decoder.call("CountTokens", GetStatsRequest())

    def list_slots(self, request: ListSlotsRequest) -> Awaitable[admin_pb2.ListSlotsResponse]:
        return self._cache.call("ListSlots", request)

    def evict(self, request: cache_pb2.EvictRequest) -> Awaitable[admin_pb2.EvictSlotsResponse]:
        self._used = True
        return self._cache.call("Evict", request)

    async def read_stats(self, timeout: float | None = None) -> ReplicaStats:
        cache, encoder, decoder = await asyncio.gather(
            *(answer(link.call("GetStats", GetStatsRequest()), timeout) for link in self._links)
        )
        return ReplicaStats(
            replica=self.name,
            model=self.record.model,
            ready=cache is not None and encoder is not None and decoder is not None,
            restarts=self.record.restarts,
            cache=cache,
            encoder=encoder,
            decoder=decoder,
        )

    async def close(self) -> None:
        self._watcher.cancel()
        for break_lease in list(self.holders):
            break_lease()
        for link in self._links:
            await link.aclose()

    async def _watch(self) -> None:
        while True:
            suspected = self._suspected.is_set()
            stats = await self.read_stats(_PROBE_SECONDS)
            if self.stats.ready and not stats.ready:
                log.warning("replica %s does not answer", self.name)
            self.stats = stats
            if suspected:  # Answers to a probe that began before the failure prove nothing.
                self._suspected.clear()
            self._on_change()
            await self._rest()

    async def _rest(self) -> None:
        """Waits until the next probe, which is longer while the replica does nothing."""
        self._used = bool(
            self.holders or self.stats.cache.cross_slots.leased or not self.stats.ready
        )
        for _ in range(_IDLE_INTERVALS):
            await wait_at_most(_PROBE_INTERVAL, self._suspected.wait())
            if self._used or self._suspected.is_set():
                return
