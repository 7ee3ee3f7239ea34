"""The slots of the pool, as an administrator sees them."""

import time

from cache_daemon.allocator import CrossSlot, Lease, SlotAllocator
from cache_daemon.kv_cache import KVCacheLayout
from cache_daemon.writer_session import is_encoding
from slotstream_protos.v1.admin_pb2 import Slot, SlotCounts


class SlotReports:
    """Describes the allocator's slots in the messages of the Admin service."""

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
        size = self._layout.cross_bytes
        return Slot(kind="cross", index=cross.index, tokens=cross.length, bytes=size)


def _state(lease: Lease) -> str:
    if lease.stale:
        return "quarantined"
    return "encoding" if is_encoding(lease) else "decoding" if lease.writers else "leased"
