import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from cache_daemon.allocator import SlotAllocator
from model_runtime.priority import MAX_OVERTAKES, Priority, Ticket

CROSS, SELVES = 4, 6
WRITERS = st.sampled_from(["encoder", "decoder"])


class Leases(RuleBasedStateMachine):
    """Keeps its own account of who may touch which slot, and of what each slot really holds."""

    def __init__(self):
        super().__init__()
        self.allocator = SlotAllocator(CROSS, SELVES)
        self.all = []
        self.media = {}  # of each lease
        self.ended = set()
        self.attached = []  # (lease, writer)
        self.cross_holds = {}
        self.self_holds = {}

    def grant(self):
        for lease in self.allocator.grant():
            if lease.cross.content:
                assert self.cross_holds[lease.cross.index] == self.media[lease]
            self.self_holds[lease.self_slots[0]] = lease

    def owners(self):
        writing = {lease for lease, _ in self.attached}
        return [x for x in self.all if x.cross and (x not in self.ended or x in writing)]

    @rule(
        beams=st.integers(1, SELVES),
        media=st.integers(0, 3),
        reuse=st.booleans(),
        ticket=st.builds(Ticket, st.sampled_from(Priority), st.sampled_from("ab")),
    )
    def lease(self, beams, media, reuse, ticket):
        lease = self.allocator.request("r", beams, bytes([media]) if reuse else b"", ticket)
        self.all.append(lease)
        self.media[lease] = media
        self.grant()

    @precondition(lambda self: self.all)
    @rule(data=st.data(), writer=WRITERS)
    def attach(self, data, writer):
        lease = data.draw(st.sampled_from(self.all))
        allowed = self.allocator.attach(lease.generation, writer)
        assert bool(allowed) == (lease.cross is not None and lease not in self.ended)
        if allowed:
            self.attached.append((lease, writer))

    @precondition(lambda self: self.attached)
    @rule(data=st.data())
    def write_and_detach(self, data):
        lease, writer = data.draw(st.sampled_from(self.attached))
        self.attached.remove((lease, writer))
        encodes = writer == "encoder" and not lease.cross.content
        if encodes:
            self.cross_holds[lease.cross.index] = self.media[lease]
        self.allocator.detach(lease.generation, writer, content=int(encodes))
        self.grant()

    @precondition(lambda self: self.attached)
    @rule(data=st.data())
    def fork(self, data):
        lease, _ = data.draw(st.sampled_from(self.attached))
        self.self_holds[data.draw(st.sampled_from(lease.self_slots))] = self.self_holds[
            lease.self_slots[0]
        ]

    @precondition(lambda self: self.all)
    @rule(data=st.data(), evict=st.booleans())
    def end(self, data, evict):
        lease = data.draw(st.sampled_from(self.all))
        if lease not in self.ended:
            self.ended.add(lease)
            (self.allocator.evict if evict else self.allocator.release)(lease)
            self.grant()

    @rule(writer=WRITERS)
    def writer_dies(self, writer):
        for lease, who in self.attached:
            if who == writer == "encoder" and not lease.cross.content:
                self.cross_holds[lease.cross.index] = "half written"
        self.attached = [pair for pair in self.attached if pair[1] != writer]
        self.allocator.release_dead_writer(writer)
        self.grant()

    @invariant()
    def every_self_slot_has_one_owner_or_is_free(self):
        held = [slot for lease in self.owners() for slot in lease.self_slots]
        assert sorted(held + self.allocator.free_self_slots) == list(range(SELVES))
        assert all(self.self_holds[lease.self_slots[0]] is lease for lease in self.owners())

    @invariant()
    def a_cross_slot_is_shared_only_when_written_and_only_for_the_same_media(self):
        for cross in self.allocator.cross:
            users = [lease for lease in self.owners() if lease.cross is cross]
            assert cross.users == len(users)
            if len(users) > 1:
                assert {self.media[lease] for lease in users} == {self.cross_holds[cross.index]}

    @invariant()
    def none_waits_for_an_empty_pool(self):
        assert self.allocator.granted or not self.allocator.waiting

    @invariant()
    def low_priority_leaves_a_slot_of_each_kind(self):
        low = [lease.sequences for lease in self.owners() if lease.priority is Priority.LOW]
        assert len(low) < 2 or (len(low) < CROSS and sum(low) < SELVES)

    def teardown(self):
        for writer in ("encoder", "decoder"):
            self.writer_dies(writer)
        while owners := self.owners():
            self.ended.add(owners[0])
            self.allocator.release(owners[0])
            self.grant()
        assert not self.allocator.waiting and not self.allocator.granted
        assert len(self.allocator.free_self_slots) == SELVES


TestLeases = Leases.TestCase
TestLeases.settings = settings(
    max_examples=150, stateful_step_count=50, derandomize=True, deadline=None, database=None
)


def test_urgent_leases_go_first_but_not_for_ever():
    allocator = SlotAllocator(1, 1)
    holder = allocator.request("holder", 1)
    allocator.grant()
    allocator.request("batch", 1)
    order = []
    for _ in range(MAX_OVERTAKES + 2):
        allocator.request("live", 1, ticket=Ticket(Priority.HIGH))
        allocator.release(holder)
        (holder,) = allocator.grant()
        order.append(holder.request_id)
    assert order == ["live"] * MAX_OVERTAKES + ["batch", "live"]


def test_the_cached_slot_unused_for_longest_makes_room():
    allocator = SlotAllocator(2, 2)

    def was_cached(key):
        lease = allocator.request("r", 1, key)
        allocator.grant()
        cached = bool(lease.cross.content)
        allocator.attach(lease.generation, "encoder")
        allocator.detach(lease.generation, "encoder", content=1)
        allocator.release(lease)
        return cached

    hits = [was_cached(key) for key in (b"a", b"b", b"a", b"c", b"a", b"b")]
    assert hits == [False, False, True, False, True, False]


def test_more_beams_than_the_pool_holds_are_refused_with_the_limit():
    with pytest.raises(ValueError, match="has 4 self slots"):
        SlotAllocator(2, 4).request("r", 5)
