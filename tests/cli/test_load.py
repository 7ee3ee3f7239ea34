import asyncio

import pytest

from slotstream.cli.load import Reply, percentile, run_load


async def test_each_item_is_sent_once_with_as_many_in_flight_as_there_are_streams():
    in_flight, most = set(), 0

    async def send(item):
        nonlocal most
        in_flight.add(item)
        most = max(most, len(in_flight))
        for _ in range(10 - item):  # Later items end sooner.
            await asyncio.sleep(0)
        in_flight.remove(item)
        return Reply(str(item), None)

    load = await run_load(send, range(10), streams=3)
    assert most == 3
    assert load.texts == list("0123456789")


async def test_a_failure_ends_the_load_with_its_own_error():
    async def send(item):
        if item == 1:
            raise LookupError(item)
        await asyncio.Event().wait()

    with pytest.raises(LookupError):
        await run_load(send, range(10), streams=2)


def test_a_percentile_is_the_value_of_nearest_rank():
    assert [percentile(range(20, 0, -1), percent) for percent in (50, 95)] == [10, 19]
    assert percentile([7.0], 95) == 7
