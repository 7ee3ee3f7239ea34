"""Allocates the KV cache's slots to leases. Plain integers: no tensors and no I/O."""

import itertools
import time
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from model_runtime.config import InvalidInput
from model_runtime.priority import FairQueue, Priority, Ticket

_ORDINARY = Ticket()


@dataclass(eq=False)
class CrossSlot:
    index: int
    content: int = 0  # What the encoder says that it wrote; 0 until it has.
    length: int = 0  # positions that the content fills
    key: bytes = b""  # Set while the content may be reused.
    users: int = 0
    # Its last user, and when that left.
    request_id: str = ""
    since: float = 0.0


@dataclass(eq=False)
class Lease:
    generation: int
    request_id: str
    sequences: int
    key: bytes
    priority: Priority
    since: float = field(default_factory=time.monotonic)
    cross: CrossSlot | None = None  # None while it waits.
    self_slots: tuple[int, ...] = ()
    writers: Counter[Hashable] = field(default_factory=Counter)
    # Released or evicted. Its slots are quarantined until the last writer has let go.
    stale: bool = False


class SlotAllocator:
    def __init__(self, cross_slots: int, self_slots: int) -> None:
        self.cross = [CrossSlot(index) for index in range(cross_slots)]
        self.free_self_slots = list(range(self_slots))
        self.waiting = FairQueue[Lease]()
        self.granted: dict[int, Lease] = {}  # by generation
        self._self_slots = self_slots
        # Slots of each kind that low priority leaves free, so that other work need not wait.
        self._reserved = (cross_slots + 4) // 8
        self._generations = itertools.count(1)

    def request(
        self, request_id: str, sequences: int, key: bytes = b"", ticket: Ticket = _ORDINARY
    ) -> Lease:
        """Queues a lease. Call `grant` after this, and after anything that may free a slot."""
        if not 1 <= sequences <= self._self_slots:
            raise InvalidInput(
                f"{sequences} sequences were asked for, and the pool has {self._self_slots} self"
                " slots; use fewer beams, or raise --self-slots"
            )
        lease = Lease(next(self._generations), request_id, sequences, key, ticket.priority)
        self.waiting.add(lease, ticket)
        return lease

    def grant(self) -> list[Lease]:
        """Gives leases all their slots at once, strictly in turn, so that none starves."""
        granted = []
        while lease := self.waiting.peek(self._within_its_share):
            if lease.sequences > len(self.free_self_slots):
                break
            if (cross := self._holding(lease.key) or self._claim_cross()) is None:
                break
            self.waiting.serve(lease)
            cross.users += 1
            lease.cross = cross
            lease.self_slots = tuple(self.free_self_slots[: lease.sequences])
            del self.free_self_slots[: lease.sequences]
            self.granted[lease.generation] = lease
            granted.append(lease)
        return granted

    def release(self, lease: Lease) -> None:
        if lease.stale:
            return
        lease.stale = True
        if lease.cross is None:
            self.waiting.remove(lease)
        self._free_if_unused(lease)

    def evict(self, lease: Lease) -> None:
        """Releases the lease, and keeps nothing of its media for reuse."""
        for cross in (lease.cross, self._holding(lease.key)):
            if cross:
                cross.key = b""
        lease.key = b""
        self.release(lease)

    def attach(self, generation: int, writer: Hashable) -> Lease | None:
        """The lease whose slots the writer may now write, or None if it is stale."""
        lease = self.granted.get(generation)
        if lease is None or lease.stale:
            return None
        lease.writers[writer] += 1
        return lease

    def detach(self, generation: int, writer: Hashable, content: int = 0, length: int = 0) -> None:
        lease = self.granted[generation]
        assert lease.cross and lease.writers[writer], "detached without an attachment"
        lease.writers -= Counter([writer])
        if content:
            lease.cross.content, lease.cross.length = content, length
            if not self._holding(lease.key):
                lease.cross.key = lease.key
        self._free_if_unused(lease)

    def release_dead_writer(self, writer: Hashable) -> None:
        """Ends the attachments of a writer whose process is confirmed dead."""
        for lease in list(self.granted.values()):
            if lease.writers.pop(writer, 0):
                self._free_if_unused(lease)

    def cached(self) -> list[CrossSlot]:
        return [cross for cross in self.cross if cross.key and not cross.users]

    def yield_to(self) -> Priority:
        """Returns the priority to which the others that hold slots should give way."""
        held = {lease.priority for lease in self.granted.values() if not lease.stale}
        return min(held) if len(held) > 1 else Priority.LOW

    def _within_its_share(self, lease: Lease) -> bool:
        if lease.priority is not Priority.LOW:
            return True
        low = [other.sequences for other in self.granted.values() if other.priority is Priority.LOW]
        left = len(self.cross) - len(low) - 1, self._self_slots - sum(low) - lease.sequences
        return not low or min(left) >= self._reserved

    def _holding(self, key: bytes) -> CrossSlot | None:
        return next((cross for cross in self.cross if key and cross.key == key), None)

    def _claim_cross(self) -> CrossSlot | None:
        """A free slot, or else the cached one that has gone unused for longest."""
        unused = (cross for cross in self.cross if not cross.users)
        cross = min(unused, key=lambda cross: (bool(cross.key), cross.since), default=None)
        if cross:
            cross.key, cross.content, cross.length = b"", 0, 0
        return cross

    def _free_if_unused(self, lease: Lease) -> None:
        if lease.stale and lease.cross and not lease.writers:
            del self.granted[lease.generation]
            self.free_self_slots += lease.self_slots
            lease.cross.users -= 1
            lease.cross.request_id, lease.cross.since = lease.request_id, time.monotonic()
