"""The cache daemon: leases for gateways, attachments for writers, reports for admins."""

import asyncio
import os
import secrets
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine

from cache_daemon.allocator import Lease, SlotAllocator
from cache_daemon.kv_cache import KVCacheLayout, SharedKVCache
from cache_daemon.reports import SlotReports
from cache_daemon.writer_session import WriterSession, is_encoding
from model_runtime.config import InvalidInput, ReplicaConfig
from model_runtime.devices import Runtime
from model_runtime.machine import own_memory
from model_runtime.priority import Priority, Ticket
from model_runtime.tasks import spawn
from slotstream_protos.internal import cache_pb2
from slotstream_protos.internal.cache_pb2 import DaemonMessage, WriterMessage
from slotstream_protos.v1 import admin_pb2


class LeaseEvicted(Exception):
    """An administrator took the lease away."""


class CacheService:
    """Owns the KV cache. Its public methods are the calls of cache.proto."""

    def __init__(
        self,
        config: ReplicaConfig,
        layout: KVCacheLayout,
        runtime: Runtime,
        broken: asyncio.Future[str],
    ) -> None:
        self._broken = broken
        self._runtime = runtime
        self._work_seconds = config.work_seconds
        self._epoch = secrets.token_hex(6)
        self._shared = SharedKVCache(layout, runtime.device, self._epoch)
        self._shared.kv_cache.leave_mark("daemon", self._epoch)
        runtime.synchronize()
        self._allocator = SlotAllocator(layout.cross_slots, layout.self_slots)
        self._reports = SlotReports(config.name, layout, self._allocator)
        self._changed: dict[Lease, asyncio.Event] = {}
        self._sessions: set[WriterSession] = set()
        self._marked: set[str] = set()
        self._counts: Counter[str] = Counter()
        self._tasks: set[asyncio.Task[object]] = set()
        self._contention = cache_pb2.Contention(yield_to=Priority.LOW)
        self._closed = False

    def close(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()
        for session in self._sessions:
            session.outbox.put_nowait(None)
        self._shared.close()

    async def lease(
        self, request: cache_pb2.LeaseRequest
    ) -> AsyncGenerator[cache_pb2.Granted, None]:
        """Waits for slots, yields the grant, and holds them until the generator is closed."""
        ticket = Ticket(Priority(request.ticket.priority), request.ticket.client)
        lease = self._allocator.request(
            request.request_id, request.sequences, request.media_key, ticket
        )
        changed = self._changed[lease] = asyncio.Event()
        try:
            self._grant()
            await changed.wait()
            if lease.cross and not lease.stale:
                changed.clear()
                yield cache_pb2.Granted(
                    lease=cache_pb2.LeaseId(epoch=self._epoch, generation=lease.generation),
                    content=cache_pb2.Content.ValueType(lease.cross.content),
                )
                await changed.wait()
            raise LeaseEvicted("the request was evicted")
        finally:
            self._release(lease)

    async def write(
        self, messages: AsyncIterator[WriterMessage]
    ) -> AsyncGenerator[DaemonMessage, None]:
        """Serves one writer, for as long as it stays connected."""
        hello = (await anext(messages)).hello
        if hello.device_uuid != (uuid := self._runtime.uuid()):
            raise InvalidInput(
                f"the {hello.role} is on device {hello.device_uuid}, and the pool on {uuid}"
            )
        session = WriterSession(hello)
        handle = b"" if session.in_process else self._shared.export()
        session.send(DaemonMessage(welcome=cache_pb2.Welcome(pool=handle, epoch=self._epoch)))
        self._sessions.add(session)
        for role in self._marked:
            session.send(DaemonMessage(marked=role))
        reader = self._spawn(self._read(session, messages))
        try:
            while message := await session.outbox.get():
                yield message
        finally:
            reader.cancel()
            self._sessions.discard(session)
            if any(session in lease.writers for lease in self._allocator.granted.values()):
                self._spawn(self._remove(session, "its connection broke while it held slots"))

    async def list_slots(self, request: admin_pb2.ListSlotsRequest) -> admin_pb2.ListSlotsResponse:
        slots = [
            s for lease in self._allocator.granted.values() for s in self._reports.leased(lease)
        ]
        if request.include_cached:
            slots += map(self._reports.cached, self._allocator.cached())
        return admin_pb2.ListSlotsResponse(slots=slots)

    async def evict(self, request: cache_pb2.EvictRequest) -> admin_pb2.EvictSlotsResponse:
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

    async def get_stats(self, _: admin_pb2.GetStatsRequest) -> admin_pb2.CacheStats:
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
            memory_bytes=own_memory(),
        )

    def _grant(self) -> None:
        for lease in self._allocator.grant():
            assert lease.cross
            self._counts.update(leases=1, reuse_hits=1 if lease.cross.content else 0)
            self._changed[lease].set()
        self._announce_contention()

    def _evict(self, leases: list[Lease]) -> None:
        for lease in leases:
            self._counts.update(evictions=1, stale_writes=lease.writers.total())
            self._allocator.evict(lease)
        for lease in leases:
            self._release(lease)

    def _release(self, lease: Lease) -> None:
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

    def _enforce_revocation(self, lease: Lease, session: WriterSession) -> None:
        if session in lease.writers:
            self._spawn(self._remove(session, "it does not let go of a stale lease"))

    async def _read(self, session: WriterSession, messages: AsyncIterator[WriterMessage]) -> None:
        async for message in messages:
            self._handle(session, message)
        session.outbox.put_nowait(None)

    def _handle(self, session: WriterSession, message: WriterMessage) -> None:
        match message.WhichOneof("message"):
            case "attach":
                session.send(self._attach(session, message.attach))
                self._announce_contention()
            case "detach":
                detach = message.detach
                self._allocator.detach(detach.generation, session, detach.content, detach.length)
                self._grant()
            case "sync":
                session.send(DaemonMessage(synced=True))
            case "marked":
                self._marked.add(session.role)
                for other in self._sessions:
                    other.send(DaemonMessage(marked=session.role))

    def _attach(self, session: WriterSession, wanted: cache_pb2.LeaseId) -> DaemonMessage:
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
            priority=lease.priority,
            cross_length=lease.cross.length,
        )
        return DaemonMessage(attached=attached)

    def _announce_contention(self) -> None:
        if self._runtime.is_cuda:
            return
        yield_to = self._allocator.yield_to()
        working = (
            lease for lease in self._allocator.granted.values() if lease.priority <= yield_to
        )
        now = cache_pb2.Contention(yield_to=yield_to, encoding=any(map(is_encoding, working)))
        for session in self._sessions:
            if yield_to != self._contention.yield_to or (
                session.role == "decoder" and now != self._contention
            ):
                session.send(DaemonMessage(contention=now))
        self._contention = now

    async def _remove(self, session: WriterSession, reason: str) -> None:
        if session.in_process:  # A thread cannot be killed, so its slots stay quarantined.
            self._break_down(f"the {session.role} is hung: {reason}")
            return
        await session.kill(reason)
        self._allocator.release_dead_writer(session)
        self._grant()

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[object]:
        task = spawn(work, "the cache daemon", self._break_down)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if self._closed:
            task.cancel()
        return task

    def _break_down(self, cause: str) -> None:
        if not self._broken.done():
            self._broken.set_result(cause)
