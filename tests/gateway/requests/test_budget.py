"""The memory for media: bounded, and nothing short waits for something long."""

import asyncio
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

from model_runtime.priority import Priority, Ticket
from slotstream import SlotstreamError
from slotstream.gateway.requests.budget import Budget, MediaMemory

LONG, LIVE, PHOTO = 13_300_000, 2 << 20, 12 * 4032 * 3024
TOTALS = pytest.mark.parametrize("total", [256 << 20, 1 << 30])


async def settle():
    for _ in range(4):
        await asyncio.sleep(0)


async def flooded(total, held, priority=Priority.LOW):
    memory, ticket = MediaMemory(total), Ticket(priority, "batch")
    waiting = [asyncio.create_task(memory.take_for_long(LONG, ticket, held)) for _ in range(100)]
    await settle()
    while memory.uploads.take_now(1 << 20, held):
        pass
    assert not waiting[-1].done()
    held.callback(lambda: [task.cancel() for task in waiting])
    return memory


@TOTALS
@pytest.mark.parametrize("priority", Priority)
async def test_a_photo_and_live_audio_do_not_wait_for_long_recordings(total, priority):
    with ExitStack() as held:
        memory = await flooded(total, held, priority)
        await asyncio.wait_for(memory.take_for_brief(PHOTO, Ticket(), held), 5)
        for _ in range(total // 8 // LIVE):
            memory.take_for_live(LIVE, held)
        assert memory.used <= total


@TOTALS
async def test_one_clients_long_recordings_leave_room_for_anothers(total):
    with ExitStack() as held:
        memory = await flooded(total, held)
        before = memory.used
        await asyncio.wait_for(memory.take_for_long(LONG, Ticket(Priority.LOW, "other"), held), 5)
        assert memory.used == before + LONG


def test_live_audio_without_room_is_refused_with_the_reason():
    memory = MediaMemory(1 << 30)
    with ExitStack() as held:
        for _ in range(256):
            memory.take_for_live(LIVE, held)
        with pytest.raises(SlotstreamError, match="media_memory"):
            memory.take_for_live(LIVE, held)
    assert [memory.burst_has_ended(LONG) for _ in range(2)] == [True, False]


@given(
    st.lists(st.tuples(st.integers(1, 120), st.sampled_from(Priority), st.booleans()), max_size=20)
)
def test_a_budget_is_never_exceeded_and_every_claim_is_granted_or_takes_nothing(claims):
    async def hold(budget, size, priority):
        with ExitStack() as held:
            await budget.take(size, Ticket(priority, str(size % 3)), held)
            await settle()

    async def run():
        budget = Budget(100, normal=0.75, low=0.5)
        tasks = [asyncio.create_task(hold(budget, size, priority)) for size, priority, _ in claims]
        await asyncio.sleep(0)
        for task, (*_, cancelled) in zip(tasks, claims, strict=True):
            if cancelled:
                task.cancel()
        await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 5)
        assert budget.peak <= 100
        assert budget.used == 0

    asyncio.run(run())
