"""Calls that share a stream must each behave as if they had their own."""

import asyncio
import contextlib

import grpc
import pytest

from benchmarks import random_models
from cache_daemon import service
from cache_daemon.writer import CacheWriter
from model_runtime.config import ReplicaConfig
from model_runtime.devices import choose_runtime
from slotstream_protos.internal.cache_pb2 import EvictRequest, LeaseRequest
from slotstream_protos.internal.cache_pb2_grpc import CacheStub
from slotstream_protos.transport import CallFailed, GrpcLink
from slotstream_protos.v1.admin_pb2 import GetStatsRequest

pytestmark = pytest.mark.timeout(60)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = random_models.whisper_toy(tmp_path_factory.mktemp("toy"))
    return ReplicaConfig("toy", str(folder), "cpu", "float32", slots=2, compile=False)


@pytest.fixture
async def daemon(config):
    running = await service.start(config, "127.0.0.1", "token")
    yield running
    await running.stop()


@pytest.fixture
async def link(daemon):
    async with contextlib.aclosing(GrpcLink(CacheStub, daemon.address, "token")) as link:
        yield link


def lease(link, name, sequences=1):
    return link.stream("Lease", LeaseRequest(request_id=name, sequences=sequences))


async def status_of(call):
    with pytest.raises(CallFailed) as failure:
        await anext(call)
    return failure.value.code


async def until_leases(link, *, held, queued=0):
    while True:
        stats = await link.call("GetStats", GetStatsRequest())
        if (stats.cross_slots.leased, stats.queued_windows) == (held, queued):
            return
        await asyncio.sleep(0.01)


async def test_closing_a_call_cancels_it_and_no_other(link):
    kept, closed, waiting, given_up = (lease(link, name) for name in "abcd")
    await asyncio.gather(anext(kept), anext(closed))
    first_in_line = asyncio.ensure_future(anext(given_up))
    granted = asyncio.ensure_future(anext(waiting))
    await until_leases(link, held=2, queued=2)
    first_in_line.cancel()
    await until_leases(link, held=2, queued=1)
    await closed.aclose()
    assert (await granted).lease.generation
    await waiting.aclose()
    await until_leases(link, held=1)


async def test_a_failure_reaches_its_own_call_with_its_status(link):
    kept, evicted = lease(link, "kept"), lease(link, "evicted")
    await asyncio.gather(anext(kept), anext(evicted))
    assert await status_of(lease(link, "greedy", 1000)) == grpc.StatusCode.INVALID_ARGUMENT
    await link.call("Evict", EvictRequest(request_ids=["evicted"]))
    assert await status_of(evicted) == grpc.StatusCode.ABORTED
    await until_leases(link, held=1)


async def test_calls_that_together_pass_grpcs_size_limit_break_no_stream(link):
    large = [lease(link, name * (3 << 20)) for name in "ab"]
    assert len(await asyncio.gather(*map(anext, large))) == 2


async def test_a_caller_that_is_gone_holds_no_lease(daemon, link):
    other = GrpcLink(CacheStub, daemon.address, "token")
    held = [lease(other, name) for name in "ab"]
    await asyncio.gather(*map(anext, held))
    await other.aclose()
    await until_leases(link, held=0)
    for call in [*held, lease(other, "late")]:
        assert await status_of(call) == grpc.StatusCode.CANCELLED


async def test_a_broken_stream_fails_its_calls_and_the_next_call_opens_another(link):
    held = lease(link, "held")
    await anext(held)
    link._shared._stream.cancel()
    assert await status_of(held) == grpc.StatusCode.CANCELLED
    await until_leases(link, held=0)
    assert (await anext(lease(link, "next"))).lease.generation


async def test_a_service_that_stops_fails_every_call(config):
    daemon = await service.start(config, "127.0.0.1", "token")
    async with contextlib.aclosing(GrpcLink(CacheStub, daemon.address, "token")) as link:
        held = [lease(link, name) for name in "ab"]
        await asyncio.gather(*map(anext, held))
        await daemon.stop()
        for call in held:
            assert await status_of(call) == grpc.StatusCode.UNAVAILABLE


async def test_the_shared_stream_needs_the_token(daemon, link):
    async with contextlib.aclosing(GrpcLink(CacheStub, daemon.address, "wrong")) as stranger:
        # gRPC gives the second if a write finds the stream closed before its status is read.
        refused = grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.INTERNAL
        assert await status_of(lease(stranger, "stranger")) in refused
    assert (await link.call("GetStats", GetStatsRequest())).leases == 0


async def test_a_writer_in_the_daemons_process_goes_past_its_port(config, daemon, link):
    writer = await CacheWriter.connect("encoder", choose_runtime(config), daemon.address, "unused")
    held = lease(link, "held")
    writer.detach(await writer.attach((await anext(held)).lease))
    await writer.close()
