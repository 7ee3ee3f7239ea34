"""One window's hold on a replica: its slots, and the calls that use them."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import AbstractContextManager

import grpc

from slotstream.errors import SlotstreamError, invalid
from slotstream.gateway.replicas.client import ReplicaClient, ReplicaLost
from slotstream_protos.internal import cache_pb2, decoder_pb2
from slotstream_protos.internal.decoder_pb2 import Alignment, DecodeResponse, Probe, SamplingParams
from slotstream_protos.internal.encoder_pb2 import EncodeRequest
from slotstream_protos.transport import CallFailed

log = logging.getLogger(__name__)

# A writer's word that a lease is stale may come just before the daemon's word on why.
_VERDICT_SECONDS = 1.0
# gRPC gives any of these for a broken connection. A service gives only the first.
_LOST = ("UNAVAILABLE", "CANCELLED", "INTERNAL", "UNKNOWN")
_STAGES = {"Lease": "queue", "Encode": "encode", "Decode": "decode", "Align": "align"}


def evicted() -> SlotstreamError:
    return SlotstreamError(grpc.StatusCode.ABORTED, "an administrator evicted the request")


class ReplicaLease:
    """One cross slot and its self slots, from `Request.lease`. Calls may raise ReplicaLost."""

    def __init__(
        self,
        replica: ReplicaClient,
        wanted: cache_pb2.LeaseRequest,
        media: memoryview,
        full: bool,
        count_tokens: Callable[[int], None],
        stage: Callable[[str], AbstractContextManager[None]],
    ) -> None:
        self.state = "queued"
        self._replica = replica
        # It is copied only once it has a slot, since many windows may wait for one.
        self._media, self._full, self._ticket = media, full, wanted.ticket
        self._stage = stage
        self._count_tokens = count_tokens
        self._content = cache_pb2.EMPTY
        self._id = cache_pb2.LeaseId()
        self._released = False
        self._waits: set[asyncio.Timeout] = set()
        self._hold = replica.lease(wanted)
        self._holder: asyncio.Task[bool] | None = None
        replica.holders.add(self.release)

    @property
    def approximate(self) -> bool:
        """Whether the cached tail stood in for part of the window."""
        return self._content == cache_pb2.APPROXIMATE

    async def wait_for_slots(self) -> None:
        async with self._calling("Lease"):
            granted = await anext(self._hold)
        self._holder = asyncio.create_task(self._hold_until_evicted())
        self._id, self._content = granted.lease, granted.content
        self.state = "encoding" if self._content == cache_pb2.EMPTY else "decoding"

    async def encode(self) -> None:
        """Runs the encoder, unless the cross slot already holds the media."""
        if self._content == cache_pb2.EMPTY:
            media, ticket = self._media.tobytes(), self._ticket
            window = EncodeRequest(lease=self._id, media=media, full=self._full, ticket=ticket)
            del media
            async with self._calling("Encode"):
                self._content = (await self._replica.encode(window)).content
        self.state = "decoding"

    async def decode(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        first_sequence: int = 0,
        probe: Probe | None = None,
    ) -> AsyncGenerator[DecodeResponse, None]:
        """Yields new tokens. The last response, and only that one, has `finish`."""
        request = decoder_pb2.DecodeRequest(
            lease=self._id, prompt=prompt, first_sequence=first_sequence, params=params, probe=probe
        )
        async with contextlib.aclosing(self._replica.decode(request)) as responses:
            while True:
                async with self._calling("Decode"):
                    response = await anext(responses)
                    self._count_tokens(len(response.tokens))
                    if response.HasField("finish"):
                        await anext(responses, None)  # So the call ends, and is not cancelled.
                        break
                yield response
        yield response

    async def align(self, prompt: Sequence[int], tokens: Sequence[int], frames: int) -> Alignment:
        request = decoder_pb2.AlignRequest(
            lease=self._id, prompt=prompt, tokens=tokens, frames=frames
        )
        async with self._calling("Align"):
            return await self._replica.align(request)

    def release(self) -> None:
        """Gives the slots back. Whoever still waits on one of the calls gets ReplicaLost."""
        self._released = True
        self._media = memoryview(b"")  # The holder's cancellation leaves this object in a cycle.
        self._replica.holders.discard(self.release)
        while self._waits:
            self._waits.pop().reschedule(0)
        if self._holder:
            # Not at once: a task that is cancelled before its first step would not close the hold.
            asyncio.get_running_loop().call_soon(self._holder.cancel)

    async def _hold_until_evicted(self) -> bool:
        try:
            await anext(self._hold, None)
        except CallFailed as error:
            return error.code == grpc.StatusCode.ABORTED
        return False

    def _lost(self) -> ReplicaLost:
        self._replica.suspect()
        return ReplicaLost(self._replica.name)

    @contextlib.asynccontextmanager
    async def _calling(self, method: str) -> AsyncIterator[None]:
        """Lets `release` interrupt a call, and turns a call's failure into the request's."""
        if self._released:
            raise self._lost()
        try:
            async with asyncio.timeout(None) as wait:
                self._waits.add(wait)
                try:
                    with self._stage(_STAGES[method]):
                        yield
                finally:
                    self._waits.discard(wait)
        except TimeoutError:
            raise self._lost() from None
        except CallFailed as error:
            code = error.code.name
            if code == "INVALID_ARGUMENT":
                raise invalid(error.details) from error
            if code == "ABORTED" or (code == "FAILED_PRECONDITION" and await self._was_evicted()):
                raise evicted() from error
            log.warning("%s failed on replica %s: %s", method, self._replica.name, error)
            if code == "OUT_OF_RANGE":  # It would overflow again.
                raise SlotstreamError(grpc.StatusCode.INTERNAL, error.details) from error
            if code in (*_LOST, "FAILED_PRECONDITION"):
                raise self._lost() from error
            raise

    async def _was_evicted(self) -> bool:
        assert self._holder
        done, _ = await asyncio.wait([self._holder], timeout=_VERDICT_SECONDS)
        return any(not holder.cancelled() and holder.result() for holder in done)
