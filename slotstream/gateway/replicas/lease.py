"""One window's hold on a replica: its slots, and the calls that use them."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from typing import Any, TypeVar

import grpc

from slotstream.errors import SlotstreamError, invalid
from slotstream.gateway.replicas.client import Replica, ReplicaLost, task_is_cancelled
from slotstream_protos.internal import cache_pb2
from slotstream_protos.internal.decoder_pb2 import (
    Alignment,
    AlignRequest,
    DecodeRequest,
    DecodeResponse,
    Probe,
    SamplingParams,
)
from slotstream_protos.internal.encoder_pb2 import EncodeRequest

# A writer's word that a lease is stale may come just before the daemon's word on why.
_VERDICT_SECONDS = 1.0

_Call = TypeVar("_Call", bound=grpc.aio.Call)


def evicted() -> SlotstreamError:
    return SlotstreamError(grpc.StatusCode.ABORTED, "an administrator evicted the request")


class ReplicaLease:
    """Made by `Request.lease`. Each method may raise ReplicaLost."""

    def __init__(
        self,
        replica: Replica,
        wanted: cache_pb2.LeaseRequest,
        window: EncodeRequest,
        count_tokens: Callable[[int], None],
    ) -> None:
        self.state = "queued"
        self._replica = replica
        self._window = window
        self._count_tokens = count_tokens
        self._content = cache_pb2.EMPTY
        self._id = cache_pb2.LeaseId()
        self._released = False
        self._hold = replica.cache.Lease(wanted, metadata=replica.metadata)
        self._calls: list[grpc.aio.Call] = [self._hold]
        replica.holders.add(self.release)

    @property
    def approximate(self) -> bool:
        """Whether the cached tail stood in for part of the window."""
        return self._content == cache_pb2.APPROXIMATE

    async def wait_for_slots(self) -> None:
        async with self._failures():
            granted = await self._hold.read()
        if not isinstance(granted, cache_pb2.Granted):
            raise self._lost()
        self._id, self._content = granted.lease, granted.content
        self.state = "encoding" if self._content == cache_pb2.EMPTY else "decoding"

    async def encode(self) -> None:
        """Does nothing if the slot already holds the media."""
        if self._content == cache_pb2.EMPTY:
            self._window.lease.CopyFrom(self._id)
            async with self._failures():
                response = await self._start(self._replica.encoder.Encode, self._window)
            self._content = response.content
        self._window.Clear()
        self.state = "decoding"

    async def decode(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        first_sequence: int = 0,
        probe: Probe | None = None,
    ) -> AsyncGenerator[DecodeResponse, None]:
        """The last response, and only that one, has `finish`."""
        request = DecodeRequest(
            lease=self._id, prompt=prompt, first_sequence=first_sequence, params=params, probe=probe
        )
        async with self._failures():
            call = self._start(self._replica.decoder.Decode, request)
            try:
                while isinstance(response := await call.read(), DecodeResponse):
                    self._count_tokens(len(response.tokens))
                    if response.HasField("finish"):
                        # Once the call is over, its sequences are free for the next one.
                        await call.code()
                        break
                    yield response
                else:
                    raise self._lost()
            finally:
                call.cancel()
        yield response

    async def align(self, prompt: Sequence[int], tokens: Sequence[int], frames: int) -> Alignment:
        request = AlignRequest(lease=self._id, prompt=prompt, tokens=tokens, frames=frames)
        async with self._failures():
            return await self._start(self._replica.decoder.Align, request)

    def release(self) -> None:
        """Gives the slots back. Whoever still waits on one of the calls gets ReplicaLost."""
        self._released = True
        self._replica.holders.discard(self.release)
        for call in reversed(self._calls):
            call.cancel()

    def _start(self, method: Callable[..., _Call], request: Any) -> _Call:
        if self._released:
            raise self._lost()
        call = method(request, metadata=self._replica.metadata)
        self._calls.append(call)
        return call

    def _lost(self) -> ReplicaLost:
        self._replica.suspect()
        return ReplicaLost(self._replica.name)

    @contextlib.asynccontextmanager
    async def _failures(self) -> AsyncIterator[None]:
        """Says what the failure of an internal call means for the request."""
        try:
            yield
        except asyncio.CancelledError:
            if task_is_cancelled() or not self._released:
                raise
            raise self._lost() from None
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                raise invalid(error.details() or "the replica refused an option") from error
            if error.code() == grpc.StatusCode.OUT_OF_RANGE:  # It would overflow again.
                raise SlotstreamError(grpc.StatusCode.INTERNAL, str(error.details())) from error
            stale = error.code() in (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.ABORTED)
            if stale and await self._was_evicted():
                raise evicted() from error
            raise self._lost() from error

    async def _was_evicted(self) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_VERDICT_SECONDS):
                return await self._hold.code() == grpc.StatusCode.ABORTED
        return False
