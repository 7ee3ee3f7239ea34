"""A running request, as the speech and vision pipelines and Admin see it."""

import contextlib
import hashlib
import logging
import time
from collections.abc import AsyncIterator
from types import TracebackType
from typing import Literal, Self

from slotstream.errors import SlotstreamError, invalid
from slotstream.gateway.keys import Caller
from slotstream.gateway.leases import Lease
from slotstream.gateway.metrics import Metrics
from slotstream.gateway.models import ServedModel
from slotstream.gateway.replicas import ReplicaLost
from slotstream.gateway.routing import Router
from slotstream.settings import Settings
from slotstream_protos.internal.cache_pb2 import LeaseRequest
from slotstream_protos.internal.encoder_pb2 import EncodeRequest

log = logging.getLogger(__name__)

Kind = Literal["transcribe", "live", "caption"]

# A window that kills every replica it meets must not go round for ever.
_ATTEMPTS = 4
_LEASE_STATES = ("decoding", "encoding", "queued")


class Request:
    def __init__(
        self,
        request_id: str,
        kind: Kind,
        model: ServedModel,
        caller: Caller,
        settings: Settings,
        router: Router,
        metrics: Metrics,
    ) -> None:
        self.id = request_id
        self.kind = kind
        self.model = model
        self.caller = caller
        self.settings = settings
        self.admitted_at = time.monotonic()
        self.uploaded_at: float | None = None  # stays None for live audio
        self.tokens = 0
        # Why the request must end, once that is decided. It takes no further lease.
        self.error: SlotstreamError | None = None
        self._router = router
        self._metrics = metrics
        self._audio_seconds = 0.0
        self._leases: set[Lease] = set()
        self._unrouted = 0

    @property
    def age(self) -> float:
        return time.monotonic() - self.admitted_at

    @property
    def state(self) -> str:
        """That of the window that has come furthest."""
        states = {lease.state for lease in self._leases} | ({"queued"} if self._unrouted else set())
        idle = "uploading" if self.uploaded_at is None and self.kind != "live" else "reading"
        return next((state for state in _LEASE_STATES if state in states), idle)

    @property
    def audio_seconds(self) -> float:
        return self._audio_seconds

    @audio_seconds.setter
    def audio_seconds(self, seconds: float) -> None:
        added = max(0.0, seconds - self._audio_seconds)
        self._metrics.audio_seconds.labels(self.model.name).inc(added)
        self._audio_seconds += added

    def count_fallback(self) -> None:
        self._metrics.fallbacks.labels(self.model.name).inc()

    def count_retry(self) -> None:
        """`attempts` calls this by itself."""
        self._metrics.retries.labels(self.model.name).inc()

    def attempts(self) -> "Attempts":
        return Attempts(self)

    @contextlib.asynccontextmanager
    async def lease(
        self, media: bytes, sequences: int = 1, full: bool = False, reuse: bool = True
    ) -> AsyncIterator[Lease]:
        """Routes the window, and waits for one cross slot and `sequences` self slots."""
        if sequences > (self.model.max_sequences or sequences):
            raise invalid(
                f"the request needs {sequences} sequences at once, "
                f"and {self.model.name} holds {self.model.max_sequences}"
            )
        key = self._media_key(media, full) if reuse and self.settings.reuse else b""
        queued_at = time.monotonic()
        self._unrouted += 1
        try:
            replica = await self._router.choose(self.model.name, key, self.settings.replica_timeout)
        finally:
            self._unrouted -= 1
        if self.error:
            raise self.error
        urgent = self.kind == "live"
        lease = Lease(
            replica,
            LeaseRequest(request_id=self.id, sequences=sequences, media_key=key, urgent=urgent),
            EncodeRequest(media=media, full=full, urgent=urgent),
            self._count_tokens,
        )
        self._leases.add(lease)
        try:
            await lease.wait_for_slots()
            self._metrics.queue_wait.labels(self.model.name).observe(time.monotonic() - queued_at)
            yield lease
        finally:
            self._leases.discard(lease)
            lease.release()

    def release_leases(self) -> None:
        """So that no slot outlives its request, whatever the pipeline left running."""
        for lease in self._leases:
            lease.release()

    def _media_key(self, media: bytes, full: bool) -> bytes:
        digest = hashlib.sha256(repr((self.model.name, self.caller.identity, full)).encode())
        digest.update(media)
        return digest.digest()

    def _count_tokens(self, count: int) -> None:
        self.tokens += count
        self._metrics.tokens.labels(self.model.name).inc(count)


class Attempts:
    """Runs a window again when its replica is lost:

    async for attempt in request.attempts():
        with attempt:
            async with request.lease(media) as lease: ...
    """

    def __init__(self, request: Request) -> None:
        self.number = 0  # of this attempt, from 1
        self._request = request
        self._again = True

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Self:
        if not self._again:
            raise StopAsyncIteration
        self._again = False
        self.number += 1
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> bool:
        lost = isinstance(error, ReplicaLost) or (
            isinstance(error, ExceptionGroup) and error.split(ReplicaLost)[1] is None
        )
        self._again = lost and self.number < _ATTEMPTS and self._request.error is None
        if self._again:
            log.warning("request %s lost a replica; its window runs again", self._request.id)
            self._request.count_retry()
        return self._again
