"""An encoder's or decoder's connection to the daemon. It attaches to a lease before it writes."""

import asyncio
import contextlib
import logging
import os
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any, Self

from cache_daemon.kv_cache import KVCache, map_kv_cache
from model_runtime.config import StartupError
from model_runtime.devices import Runtime
from model_runtime.priority import Priority
from model_runtime.tasks import spawn, wait_at_most
from slotstream_protos.internal import cache_pb2, cache_pb2_grpc
from slotstream_protos.internal.cache_pb2 import DaemonMessage, WriterMessage
from slotstream_protos.transport import CallFailed, DirectLink, connect, is_in_process

log = logging.getLogger(__name__)


class StaleLease(Exception):
    """The lease was evicted or released, or belongs to an earlier epoch."""


@dataclass(eq=False)
class Attachment:
    """A writer's hold on a lease's slots. It lasts until detached, even if the lease goes stale."""

    generation: int
    cross_slot: int
    self_slots: tuple[int, ...]
    content: cache_pb2.Content.ValueType
    priority: Priority
    cross_length: int
    # Set when the lease goes stale: launch nothing more for it, and detach.
    revoked: bool = False


class CacheWriter:
    kv_cache: KVCache

    def __init__(self, role: str, runtime: Runtime, address: str, token: str) -> None:
        self.broken: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.on_contention: Callable[[Priority, bool], None] = lambda *_: None
        self._role = role
        self._runtime = runtime
        self._epoch = ""
        # A window takes a dozen messages, so they skip the port of a daemon in this process.
        stub, direct = cache_pb2_grpc.CacheStub, is_in_process(address)
        self._link = DirectLink(address) if direct else connect(stub, address, token)
        self._inbox = self._link.stream("Write", self._outgoing())
        self._outbox: asyncio.Queue[WriterMessage] = asyncio.Queue()
        self._asked: deque[tuple[int, asyncio.Future[Attachment]]] = deque()
        self._attachments: set[Attachment] = set()
        self._marked: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._syncs: deque[asyncio.Event] = deque()
        self._receiver: asyncio.Task[object] | None = None

    @classmethod
    async def connect(cls, role: str, runtime: Runtime, address: str, token: str) -> Self:
        writer = cls(role, runtime, address, token)
        try:
            await writer._map_kv_cache()
        except BaseException:
            await writer.close()
            raise
        return writer

    async def _map_kv_cache(self) -> None:
        uuid = await asyncio.to_thread(self._runtime.uuid)
        hello = cache_pb2.Hello(role=self._role, pid=os.getpid(), device_uuid=uuid)
        self._outbox.put_nowait(WriterMessage(hello=hello))
        try:
            answer = await anext(self._inbox)
        except CallFailed as error:
            raise StartupError(f"the cache daemon refused: {error.details}") from error
        self._epoch = answer.welcome.epoch
        self.kv_cache = await asyncio.to_thread(map_kv_cache, answer.welcome.pool, self._epoch)
        self._check_mark("daemon")
        self._receiver = spawn(self._receive(), f"the {self._role}'s link", self._disconnect)

    def leave_mark(self) -> None:
        self.kv_cache.leave_mark(self._role, self._epoch)
        self._runtime.synchronize()
        self._outbox.put_nowait(WriterMessage(marked=True))

    async def expect_mark(self, role: str) -> None:
        """Waits for that writer to start, then reads what its process wrote."""
        marked = asyncio.create_task(self._marked[role].wait())
        either: list[asyncio.Future[Any]] = [marked, self.broken]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if marked.cancel():
            raise StartupError(self.broken.result())
        self._check_mark(role)

    async def attach(self, lease: cache_pb2.LeaseId) -> Attachment:
        if self.broken.done():
            raise ConnectionError(self.broken.result())
        answer: asyncio.Future[Attachment] = asyncio.get_running_loop().create_future()
        self._asked.append((lease.generation, answer))
        self._outbox.put_nowait(WriterMessage(attach=lease))
        try:
            return await answer
        except asyncio.CancelledError:
            if answer.done() and not answer.cancelled() and not answer.exception():
                self.detach(answer.result())
            raise

    def detach(
        self,
        attachment: Attachment,
        content: cache_pb2.Content.ValueType = cache_pb2.EMPTY,
        length: int = 0,
    ) -> None:
        """Call this only when no launched work can still write to the slots."""
        self._attachments.remove(attachment)
        detach = cache_pb2.Detach(generation=attachment.generation, content=content, length=length)
        self._outbox.put_nowait(WriterMessage(detach=detach))

    async def sync(self) -> None:
        """Returns once the daemon has handled all that was sent, or is gone."""
        if not self.broken.done():
            self._syncs.append(synced := asyncio.Event())
            self._outbox.put_nowait(WriterMessage(sync=True))
            await synced.wait()

    def dropped(self, generation: int, reason: str = "it was evicted or released") -> StaleLease:
        """Logs that a write was dropped, and returns the error that says so."""
        message = f"lease {generation} is stale: {reason}"
        log.warning("The %s dropped a write, because %s", self._role, message)
        return StaleLease(message)

    def break_down(self, cause: str) -> None:
        if not self.broken.done():
            self.broken.set_result(cause)
            for synced in self._syncs:
                synced.set()

    async def close(self) -> None:
        if self._receiver:
            await wait_at_most(1, self._outbox.join())
            self._receiver.cancel()
            await asyncio.wait([self._receiver])
        await self._inbox.aclose()
        await self._link.aclose()

    def _check_mark(self, owner: str) -> None:
        if not self.kv_cache.has_mark(owner, self._epoch):
            raise StartupError(
                f"the pool is not shared: the {self._role} cannot read what the {owner} wrote"
            )

    async def _outgoing(self) -> AsyncIterator[WriterMessage]:
        while True:
            yield await self._outbox.get()
            self._outbox.task_done()

    async def _receive(self) -> None:
        with contextlib.suppress(CallFailed):
            async for message in self._inbox:
                self._handle(message)
        self._disconnect("the cache daemon is gone")

    def _disconnect(self, cause: str) -> None:
        self.break_down(cause)
        for attachment in self._attachments:
            attachment.revoked = True
        for _, answer in self._asked:
            if not answer.done():
                answer.set_exception(ConnectionError(self.broken.result()))

    def _handle(self, message: DaemonMessage) -> None:
        match message.WhichOneof("message"):
            case "attached":
                generation, answer = self._asked.popleft()
                slots = message.attached
                attachment = Attachment(
                    generation,
                    slots.cross_slot,
                    tuple(slots.self_slots),
                    slots.content,
                    Priority(slots.priority),
                    slots.cross_length,
                )
                self._attachments.add(attachment)
                if answer.cancelled():
                    self.detach(attachment)
                else:
                    answer.set_result(attachment)
            case "refused":
                generation, answer = self._asked.popleft()
                if not answer.cancelled():
                    answer.set_exception(self.dropped(generation, message.refused.reason))
            case "revoked":
                for attachment in self._attachments:
                    attachment.revoked |= attachment.generation == message.revoked
            case "marked":
                self._marked[message.marked].set()
            case "synced":
                self._syncs.popleft().set()
            case "contention":
                now = message.contention
                self.on_contention(Priority(now.yield_to), now.encoding)
