"""A gateway's connection to one replica, and what it knows of the replica's health."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from slotstream.errors import SlotstreamError
from slotstream.gateway.cluster.directory import ReplicaRecord
from slotstream_protos.internal import cache_pb2_grpc, decoder_pb2_grpc, encoder_pb2_grpc
from slotstream_protos.transport import open_channel, token_metadata
from slotstream_protos.v1.admin_pb2 import GetStatsRequest, ReplicaStats

log = logging.getLogger(__name__)

# How long Admin waits for a replica. A probe waits longer: its failure stops the routing.
ANSWER_SECONDS = 3.0
_PROBE_SECONDS = 10.0
_PROBE_INTERVAL = 1.0

_Answer = TypeVar("_Answer")


class ReplicaLost(SlotstreamError):
    """The window's replica failed. The window may be run again, on a new lease."""

    def __init__(self, replica: str) -> None:
        message = f"replica {replica} failed while it worked on the request; try again"
        super().__init__(grpc.StatusCode.UNAVAILABLE, message)


async def answer(
    method: Callable[..., Awaitable[_Answer]], query: Message, metadata: Any, timeout: float
) -> _Answer | None:
    """Makes a call. None if it fails, or its channel is closed before or during it."""
    try:
        return await method(query, metadata=metadata, timeout=timeout)
    except (grpc.aio.AioRpcError, grpc.aio.UsageError):
        return None
    except asyncio.CancelledError:
        if task_is_cancelled():
            raise
        return None


def task_is_cancelled() -> bool:
    """gRPC also raises CancelledError when only the call was cancelled, and not its task."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


class Replica:
    """Lives for as long as the directory lists the replica as ready at the same addresses."""

    def __init__(self, record: ReplicaRecord, token: str, on_change: Callable[[], None]) -> None:
        self.record = record
        self.name = record.replica
        self.metadata = token_metadata(token)
        addresses = record.cache_address, record.encoder_address, record.decoder_address
        self._channels = cache, encoder, decoder = [open_channel(address) for address in addresses]
        self.cache: cache_pb2_grpc.CacheAsyncStub = cache_pb2_grpc.CacheStub(cache)  # type: ignore[assignment]
        self.encoder: encoder_pb2_grpc.EncoderAsyncStub = encoder_pb2_grpc.EncoderStub(encoder)  # type: ignore[assignment]
        self.decoder: decoder_pb2_grpc.DecoderAsyncStub = decoder_pb2_grpc.DecoderStub(decoder)  # type: ignore[assignment]
        # At most a second old. `ready` says whether all three services answered.
        self.stats = ReplicaStats(replica=record.replica, model=record.model)
        # One for each lease that this gateway holds or waits for here; it breaks that lease.
        self.holders: set[Callable[[], None]] = set()
        self._on_change = on_change
        self._suspected = asyncio.Event()
        self._watcher = asyncio.create_task(self._watch())

    @property
    def usable(self) -> bool:
        return self.stats.ready and not self._suspected.is_set()

    def suspect(self) -> None:
        """A call failed: no window comes here until the services have answered again."""
        self._suspected.set()

    async def ask(
        self,
        method: Callable[..., Awaitable[_Answer]],
        query: Message,
        timeout: float | None = None,
    ) -> _Answer | None:
        return await answer(method, query, self.metadata, timeout or ANSWER_SECONDS)

    async def read_stats(self, timeout: float | None = None) -> ReplicaStats:
        cache, encoder, decoder = await asyncio.gather(
            self.ask(self.cache.GetStats, GetStatsRequest(), timeout),
            self.ask(self.encoder.GetStats, GetStatsRequest(), timeout),
            self.ask(self.decoder.GetStats, GetStatsRequest(), timeout),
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
        for channel in self._channels:
            await channel.close()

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
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PROBE_INTERVAL):
                    await self._suspected.wait()
