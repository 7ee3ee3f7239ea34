"""The cache daemon: leases for gateways, attachments for writers, reports for admins."""

import asyncio
import contextlib
import logging
import os
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Coroutine

import grpc
import psutil

from cache_daemon.allocator import CrossSlot, Lease, SlotAllocator
from cache_daemon.allocator import Lease as Held
from cache_daemon.kv_cache import KVCacheLayout, SharedKVCache
from cache_daemon.statuses import Context, when_done
from model_runtime.config import ReplicaConfig
from model_runtime.devices import Runtime
from slotstream_protos.internal import cache_pb2, cache_pb2_grpc
from slotstream_protos.internal.cache_pb2 import DaemonMessage, WriterMessage
from slotstream_protos.v1 import admin_pb2
from slotstream_protos.v1.admin_pb2 import Slot, SlotCounts

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.02


class Session:
    def __init__(self, hello: cache_pb2.Hello) -> None:
        self.role = hello.role
        self.outbox: asyncio.Queue[cache_pb2.DaemonMessage | None] = asyncio.Queue()
        # psutil remembers when it started, and so never signals a later process with its id.
        self._process = psutil.Process(hello.pid)

    def send(self, message: cache_pb2.DaemonMessage) -> None:
        self.outbox.put_nowait(message)

    async def kill(self, reason: str) -> None:
        """Returns when the process can write no more. Nothing short of its death proves that."""
        if self._process.pid != os.getpid() and not self._is_dead():
            log.warning("Killing the %s (process %d): %s", self.role, self._process.pid, reason)
            with contextlib.suppress(psutil.NoSuchProcess):
                self._process.kill()
        while not self._is_dead():
            await asyncio.sleep(_POLL_SECONDS)

    def _is_dead(self) -> bool:
        process = self._process
        try:
            # A process shows as a zombie while its other threads are still ending.
            gone = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
            return gone or not process.is_running()
        except psutil.NoSuchProcess:
            return True


def is_encoding(lease: Lease) -> bool:
    return any(isinstance(writer, Session) and writer.role == "encoder" for writer in lease.writers)


class Reports:
    def __init__(self, model: str, layout: KVCacheLayout, allocator: SlotAllocator) -> None:
        self._model = model
        self._layout = layout
        self._allocator = allocator

    def leased(self, lease: Lease) -> list[Slot]:
        if lease.cross is None:
            return []
        slots = [self._cross(lease.cross)]
        slots += [
            Slot(kind="self", index=i, bytes=self._layout.self_bytes) for i in lease.self_slots
        ]
        for slot in slots:
            slot.model, slot.request_id, slot.state = self._model, lease.request_id, _state(lease)
            slot.age_seconds = time.monotonic() - lease.since
        return slots

    def cached(self, cross: CrossSlot) -> Slot:
        slot = self._cross(cross)
        slot.model, slot.state = self._model, "cached"
        slot.age_seconds = time.monotonic() - cross.since
        return slot

    def cross_counts(self) -> SlotCounts:
        leases = self._allocator.granted.values()
        leased = {lease.cross for lease in leases if not lease.stale}
        quarantined = {lease.cross for lease in leases} - leased
        total, cached = self._layout.cross_slots, len(self._allocator.cached())
        return SlotCounts(
            total=total,
            free=total - cached - sum(cross.users > 0 for cross in self._allocator.cross),
            leased=len(leased),
            cached=cached,
            quarantined=len(quarantined),
            bytes_each=self._layout.cross_bytes,
        )

    def self_counts(self) -> SlotCounts:
        leases = self._allocator.granted.values()
        return SlotCounts(
            total=self._layout.self_slots,
            free=len(self._allocator.free_self_slots),
            leased=sum(lease.sequences for lease in leases if not lease.stale),
            quarantined=sum(lease.sequences for lease in leases if lease.stale),
            bytes_each=self._layout.self_bytes,
        )

    def _cross(self, cross: CrossSlot) -> Slot:
        tokens = self._layout.cross_shape[4] if cross.content else 0
        return Slot(kind="cross", index=cross.index, tokens=tokens, bytes=self._layout.cross_bytes)


def _state(lease: Lease) -> str:
    if lease.stale:
        return "quarantined"
    return "encoding" if is_encoding(lease) else "decoding" if lease.writers else "leased"


class CacheService(cache_pb2_grpc.CacheServicer):
    def __init__(self, config: ReplicaConfig, layout: KVCacheLayout, runtime: Runtime) -> None:
        self._runtime = runtime
        self._work_seconds = config.work_seconds
        self._epoch = secrets.token_hex(6)
        self._shared = SharedKVCache(layout, runtime.device, self._epoch)
        self._shared.kv_cache.leave_mark("daemon", self._epoch)
        runtime.synchronize()
        self._allocator = SlotAllocator(layout.cross_slots, layout.self_slots)
        self._reports = Reports(config.name, layout, self._allocator)
        self._changed: dict[Held, asyncio.Event] = {}
        self._sessions: set[Session] = set()
        self._marked: set[str] = set()
        self._counts: Counter[str] = Counter()
        self._watchers: set[asyncio.Task[None]] = set()
        self._encoding = False
        self._closed = False

    def close(self) -> None:
        self._closed = True
        for watcher in self._watchers:
            watcher.cancel()
        self._shared.close()

    async def Lease(
        self, request: cache_pb2.LeaseRequest, context: Context
    ) -> AsyncIterator[cache_pb2.Granted]:
        try:
            lease = self._allocator.request(
                request.request_id, request.sequences, request.media_key, request.urgent
            )
        except ValueError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        changed = self._changed[lease] = asyncio.Event()
        when_done(context, lambda: self._release(lease))
        self._grant()
        await changed.wait()
        if lease.cross and not lease.stale:
            changed.clear()
            yield cache_pb2.Granted(
                lease=cache_pb2.LeaseId(epoch=self._epoch, generation=lease.generation),
                content=cache_pb2.Content.ValueType(lease.cross.content),
            )
            await changed.wait()
        await context.abort(grpc.StatusCode.ABORTED, "the request was evicted")

    async def Write(
        self, messages: AsyncIterator[WriterMessage], context: Context
    ) -> AsyncIterator[DaemonMessage]:
        hello = (await anext(aiter(messages))).hello
        if hello.device_uuid != self._runtime.uuid():
            await context.abort(
                grpc.StatusCode.FAILED_PRECONDITION,
                f"the {hello.role} is on device {hello.device_uuid}, and the pool on"
                f" {self._runtime.uuid()}",
            )
        session = Session(hello)
        handle = b"" if hello.pid == os.getpid() else self._shared.export()
        session.send(DaemonMessage(welcome=cache_pb2.Welcome(pool=handle, epoch=self._epoch)))
        self._sessions.add(session)
        for role in self._marked:
            session.send(DaemonMessage(marked=role))
        self._watch(self._serve_writer(session, messages))
        while message := await session.outbox.get():
            yield message

    async def ListSlots(
        self, request: admin_pb2.ListSlotsRequest, context: Context
    ) -> admin_pb2.ListSlotsResponse:
        slots = [
            s for lease in self._allocator.granted.values() for s in self._reports.leased(lease)
        ]
        if request.include_cached:
            slots += map(self._reports.cached, self._allocator.cached())
        return admin_pb2.ListSlotsResponse(slots=slots)

    async def Evict(
        self, request: cache_pb2.EvictRequest, context: Context
    ) -> admin_pb2.EvictSlotsResponse:
        wanted = set(request.request_ids)
        leases = [lease for lease in self._changed if lease.request_id in wanted]
        # A cross slot that another request reads is not freed.
        kept = {lease.cross.index for lease in self._changed.keys() - leases if lease.cross}
        slots = {
            (slot.kind, slot.index): slot
            for lease in leases
            for slot in self._reports.leased(lease)
            if slot.kind == "self" or slot.index not in kept
        }
        by_age = request.HasField("cached_older_than_seconds")
        for cross in self._allocator.cached():
            slot = self._reports.cached(cross)
            old = by_age and slot.age_seconds >= request.cached_older_than_seconds
            if old or cross.request_id in wanted:
                slots[slot.kind, slot.index] = slot
                if not request.dry_run:
                    cross.key = b""
        if not request.dry_run:
            self._evict(leases)
        return admin_pb2.EvictSlotsResponse(
            request_ids=sorted({lease.request_id for lease in leases}),
            slots=slots.values(),
            freed_bytes=sum(slot.bytes for slot in slots.values()),
            dry_run=request.dry_run,
        )

    async def GetStats(
        self, request: admin_pb2.GetStatsRequest, context: Context
    ) -> admin_pb2.CacheStats:
        return admin_pb2.CacheStats(
            epoch=self._epoch,
            device=str(self._runtime.device),
            precision=self._runtime.precision,
            cross_slots=self._reports.cross_counts(),
            self_slots=self._reports.self_counts(),
            queued_windows=len(self._allocator.waiting),
            leases=self._counts["leases"],
            reuse_hits=self._counts["reuse_hits"],
            evictions=self._counts["evictions"],
            stale_writes=self._counts["stale_writes"],
            pid=os.getpid(),
        )

    def _grant(self) -> None:
        for lease in self._allocator.grant():
            assert lease.cross
            self._counts.update(leases=1, reuse_hits=1 if lease.cross.content else 0)
            self._changed[lease].set()

    def _evict(self, leases: list[Held]) -> None:
        for lease in leases:
            self._counts.update(evictions=1, stale_writes=lease.writers.total())
            self._allocator.evict(lease)
        for lease in leases:
            self._release(lease)

    def _release(self, lease: Held) -> None:
        if (changed := self._changed.pop(lease, None)) is None:
            return
        changed.set()
        self._allocator.release(lease)
        for session in self._sessions & lease.writers.keys():
            session.send(DaemonMessage(revoked=lease.generation))
            asyncio.get_running_loop().call_later(
                self._work_seconds, self._enforce_revocation, lease, session
            )
        self._grant()

    def _enforce_revocation(self, lease: Held, session: Session) -> None:
        if session in lease.writers:
            self._watch(self._remove(session, "it does not let go of a stale lease"))

    async def _serve_writer(self, session: Session, messages: AsyncIterator[WriterMessage]) -> None:
        try:
            async for message in messages:
                self._handle(session, message)
        finally:
            self._sessions.discard(session)
            session.outbox.put_nowait(None)
            if any(session in lease.writers for lease in self._allocator.granted.values()):
                self._watch(self._remove(session, "its connection broke while it held slots"))

    def _handle(self, session: Session, message: WriterMessage) -> None:
        match message.WhichOneof("message"):
            case "attach":
                session.send(self._attach(session, message.attach))
                self._announce_encoding()
            case "detach":
                detach = message.detach
                self._allocator.detach(detach.generation, session, detach.content, detach.length)
                self._announce_encoding()
                self._grant()
            case "sync":
                session.send(DaemonMessage(synced=True))
            case "marked":
                self._marked.add(session.role)
                for other in self._sessions:
                    other.send(DaemonMessage(marked=session.role))

    def _attach(self, session: Session, wanted: cache_pb2.LeaseId) -> DaemonMessage:
        current = wanted.epoch == self._epoch
        lease = self._allocator.attach(wanted.generation, session) if current else None
        if lease is None:
            self._counts["stale_writes"] += 1
            reason = "it was evicted or released" if current else "it is of an earlier epoch"
            return DaemonMessage(refused=cache_pb2.Refused(reason=reason))
        assert lease.cross
        attached = cache_pb2.Attached(
            cross_slot=lease.cross.index,
            self_slots=lease.self_slots,
            content=cache_pb2.Content.ValueType(lease.cross.content),
            urgent=lease.urgent,
            cross_length=lease.cross.length,
        )
        return DaemonMessage(attached=attached)

    def _announce_encoding(self) -> None:
        encoding = any(map(is_encoding, self._allocator.granted.values()))
        if encoding != self._encoding:
            self._encoding = encoding
            for session in self._sessions:
                if session.role == "decoder":
                    session.send(DaemonMessage(encoding=encoding))

    async def _remove(self, session: Session, reason: str) -> None:
        await session.kill(reason)
        self._allocator.release_dead_writer(session)
        self._announce_encoding()
        self._grant()

    def _watch(self, work: Coroutine[None, None, None]) -> None:
        if self._closed:
            work.close()
            return
        task = asyncio.create_task(work)
        self._watchers.add(task)
        task.add_done_callback(self._watchers.discard)
