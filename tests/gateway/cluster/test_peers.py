"""Two gateways that share a replica through a real Redis."""

import asyncio
import signal

import pytest

from slotstream.gateway.cluster.directory import GatewayRecord, open_directory
from tests.support.calls import ENDLESS, Upload, clip, fails, holding_slots, tokens_of
from tests.support.stack import eventually


@pytest.fixture
def directory(stack, redis_server):
    """Lists the replica again every second, as the supervisor does."""
    directory = open_directory(redis_server.url, stack.token)
    record = stack.replica(stack.models[0]).record

    async def keep_published():
        while True:
            await directory.publish([record])
            await asyncio.sleep(1)

    publishing = asyncio.run_coroutine_threadsafe(keep_published(), stack.loop)
    yield directory
    publishing.cancel()
    stack.run(directory.close())


@pytest.fixture
def gateways(directory, redis_server, serve):
    apis = [serve(redis_url=redis_server.url) for _ in range(2)]
    eventually(lambda: all(len(api.stats().gateways) == 2 for api in apis))
    return apis


def test_any_gateway_lists_and_evicts_any_request(gateways, check_sound):
    here, there = gateways
    upload = Upload(there, request_id="uploading")
    busy = there.stream(request_id="busy", **ENDLESS)
    next(event for event in busy if event.HasField("delta"))
    assert {r.gateway for r in here.requests().values()} == {there.server.gateway.name}
    assert here.evict(all=True, dry_run=True).request_ids == ["busy", "uploading"]
    freed = here.evict(older_than_seconds=0)
    assert freed.request_ids == ["busy", "uploading"]
    assert sorted(slot.kind for slot in freed.slots if slot.state != "cached") == ["cross", "self"]
    for call in busy, upload.call:
        with fails("ABORTED"):
            list(call)
    assert (check_sound(here), check_sound(there)) == ({}, {"ABORTED": 2})


def test_an_id_is_taken_in_the_whole_cluster_only_while_it_runs(gateways, reference_tokens):
    here, there = gateways
    upload = Upload(there, request_id="shared")
    eventually(lambda: here.server.run(here.server.gateway._peers._is_running("shared")))
    with fails("ALREADY_EXISTS"):
        here.transcribe(request_id="shared")
    assert upload.finish(clip()) == reference_tokens
    assert tokens_of(here.transcribe(request_id="shared")) == reference_tokens


def test_windows_avoid_a_replica_that_another_gateway_loads(stack, redis_server, serve):
    pair = [stack.replica(stack.models[0], number) for number in (0, 1)]
    api = serve(pair, redis_url=redis_server.url, reuse=False)
    with holding_slots(stack, pair[0], 16), holding_slots(stack, pair[1], 16):
        # Its own HTTP port stands in for the port of a gateway that has died.
        other = GatewayRecord("other", api.server.http_address, load={"tiny-0": 9})
        api.server.run(api.server.running.directory.announce(other))
        eventually(lambda: api.stats().unreachable == ["other"])
        calls = [api.stream() for _ in range(4)]
        eventually(lambda: [r.cache.queued_windows for r in api.stats().replicas] == [0, 4])
        for call in calls:
            call.cancel()
    api.server.wait_idle()


def test_streams_go_on_without_redis_and_it_is_rebuilt(
    stack, gateways, directory, redis_server, check_sound, reference_tokens
):
    here, there = gateways
    upload = Upload(there, request_id="spanning")
    next(upload.call)
    for lose_redis in lambda: redis_server.process.send_signal(signal.SIGSTOP), redis_server.stop:
        lose_redis()
        assert tokens_of(here.transcribe()) == reference_tokens
    stack.run(asyncio.sleep(0.7))  # Both gateways have now found it gone.
    assert tokens_of(here.transcribe()) == reference_tokens
    assert list(here.requests()) == ["spanning"]
    redis_server.start()

    def rebuilt():
        running = [set(record.request_ids) for record in stack.run(directory.gateways()) or []]
        return sorted(running, key=len) == [set(), {"spanning"}] and stack.run(directory.replicas())

    eventually(rebuilt, seconds=10)
    assert upload.finish(clip()) == reference_tokens
    assert (check_sound(here), check_sound(there)) == ({"OK": 3}, {"OK": 1})
