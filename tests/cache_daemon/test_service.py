"""The daemon with real writers. Here the encoder and the decoder are processes of their own."""

import asyncio
import contextlib
import dataclasses
import os
import random
import signal

import grpc
import pytest
import torch

from benchmarks import random_models
from benchmarks.processes import ReplicaClient, ReplicaProcesses
from cache_daemon import service
from cache_daemon.writer import CacheWriter, StaleLease
from model_runtime.checkpoint import open_checkpoint
from model_runtime.config import ReplicaConfig, StartupError
from model_runtime.devices import Runtime, choose_runtime
from slotstream_protos.internal.cache_pb2 import EvictRequest, LeaseId, LeaseRequest
from slotstream_protos.v1.admin_pb2 import GetStatsRequest, ListSlotsRequest

OPTIONS = {"min_new_tokens": 20, "max_new_tokens": 20, "no_repeat_ngram_size": 1}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = random_models.whisper_toy(tmp_path_factory.mktemp("toy"))
    return ReplicaConfig("toy", str(folder), "cpu", "float32", slots=1, self_slots=2, compile=False)


@pytest.fixture(scope="module")
def replica(config):
    with ReplicaProcesses(config) as replica:
        yield replica


@pytest.fixture(scope="module")
def inputs(config):
    spec = open_checkpoint(config.source).spec
    windows = [random_models.random_media(spec, seed) for seed in range(2)]
    return windows, random_models.start_prompt(spec)


@pytest.fixture
async def client(replica):
    async with ReplicaClient(replica.addresses, replica.token) as client:
        yield client
        await until(client, lambda slots: not slots)


async def until(client, holds):
    async with asyncio.timeout(30):
        while True:
            answer = await client.cache.ListSlots(ListSlotsRequest(), metadata=client.metadata)
            if holds([slot.state for slot in answer.slots]):
                return
            await asyncio.sleep(0.01)


async def evict(client, request_id, **fields):
    request = EvictRequest(request_ids=[request_id], **fields)
    return await client.cache.Evict(request, metadata=client.metadata)


@contextlib.asynccontextmanager
async def own_daemon(config):
    """A daemon in this process, for writers that the test plays itself."""
    daemon = await service.start(config, "127.0.0.1", "token")
    addresses = dict.fromkeys(["cache", "encoder", "decoder"], daemon.address)
    try:
        async with ReplicaClient(addresses, "token") as client:
            yield daemon.address, client
    finally:
        await daemon.stop()


async def test_a_stale_leases_writes_are_dropped_with_a_warning(config, caplog):
    async with own_daemon(config) as (address, client):
        writer = await CacheWriter.connect("encoder", choose_runtime(config), address, "token")
        async with client.lease("old") as old:
            await evict(client, "old")
            async with client.lease("new") as new:
                earlier = LeaseId(epoch="earlier", generation=new.lease.generation)
                for lease, cause in ((old.lease, "evicted"), (earlier, "earlier epoch")):
                    with pytest.raises(StaleLease, match=cause):
                        await writer.attach(lease)
        stats = await client.cache.GetStats(GetStatsRequest(), metadata=client.metadata)
        await writer.close()
    assert (stats.stale_writes, stats.evictions, stats.leases) == (2, 1, 2)
    assert caplog.text.count("The encoder dropped a write") == 2


async def test_a_stale_lease_never_reaches_the_slots_next_owner(client, inputs):
    (mine, theirs), prompt = inputs
    expected = await client.generate("reference", mine, prompt, **OPTIONS)
    assert expected != await client.generate("reference", theirs, prompt, **OPTIONS)
    async with client.lease("old") as old:
        await evict(client, "old")
        async with client.lease("new") as new:
            await client.encode(new, mine)
            for write in (client.encode(old, theirs), client.decode(old, prompt).read()):
                with pytest.raises(grpc.RpcError) as error:
                    await write
                assert error.value.code() == grpc.StatusCode.FAILED_PRECONDITION
            parts = client.decode(new, prompt, **OPTIONS)
            assert [token async for part in parts for token in part.tokens] == expected


async def test_eviction_that_races_a_write_gives_an_error_or_a_whole_result(client, inputs):
    windows, prompt = inputs
    loop, chance = asyncio.get_running_loop(), random.Random(0)
    start = loop.time()
    expected = [await client.generate("reference", one, prompt, **OPTIONS) for one in windows]
    duration, stopped = (loop.time() - start) / 2, 0
    for _ in range(25):
        victim = asyncio.create_task(client.generate("victim", windows[0], prompt, **OPTIONS))
        await asyncio.sleep(0.002)
        heir = asyncio.create_task(client.generate("heir", windows[1], prompt, **OPTIONS))
        await asyncio.sleep(chance.uniform(0, duration))
        await evict(client, "victim")
        try:
            assert await victim == expected[0]
        except grpc.RpcError as error:
            assert error.code() in (grpc.StatusCode.ABORTED, grpc.StatusCode.FAILED_PRECONDITION)
            stopped += 1
        assert await heir == expected[1]
    assert stopped


async def test_a_stopped_writer_keeps_its_slots_from_the_next_owner(client, replica, inputs):
    (first, second), prompt = inputs
    expected = await client.generate("reference", second, prompt, **OPTIONS)
    decoder = replica.processes["decoder"].pid
    async with client.lease("old") as old:
        await client.encode(old, first)
        await client.decode(old, prompt, min_new_tokens=440).read()
        os.kill(decoder, signal.SIGSTOP)
        try:
            await evict(client, "old")
            heir = asyncio.create_task(client.generate("heir", second, prompt, **OPTIONS))
            await asyncio.sleep(0.3)
            await until(client, lambda states: states == ["quarantined"] * 2)
            stats = await client.cache.GetStats(GetStatsRequest(), metadata=client.metadata)
            assert (stats.queued_windows, stats.cross_slots.quarantined) == (1, 1)
        finally:
            os.kill(decoder, signal.SIGCONT)
    assert await heir == expected


async def test_a_dry_run_reports_what_eviction_then_frees(client, inputs):
    request = LeaseRequest(request_id="held", sequences=2, media_key=b"k")
    call = client.cache.Lease(request, metadata=client.metadata)
    await client.encode(await call.read(), inputs[0][0])
    planned = await evict(client, "held", dry_run=True)
    await until(client, lambda states: states == ["leased"] * 3)
    done = await evict(client, "held")
    assert (done.freed_bytes, len(done.slots)) == (planned.freed_bytes, 3)
    assert await call.code() == grpc.StatusCode.ABORTED
    async with client.lease("again", media_key=b"k") as granted:
        assert not granted.content


async def test_a_hung_writer_is_killed_and_only_then_are_its_slots_free(config, inputs):
    config = dataclasses.replace(config, work_seconds=0.2)
    writers = ReplicaProcesses(config)
    async with own_daemon(config) as (address, _):
        writers.token, writers.addresses["cache"] = "token", address
        try:
            await asyncio.to_thread(writers.start, "encoder", "decoder")
            async with ReplicaClient(writers.addresses, "token") as client:
                async with client.lease("old") as old:
                    await client.encode(old, inputs[0][0])
                    call = client.decode(old, inputs[1], min_new_tokens=440)
                    await call.read()
                    os.kill(writers.processes["decoder"].pid, signal.SIGSTOP)
                async with asyncio.timeout(30), client.lease("new"):
                    assert writers.processes["decoder"].exitcode == -signal.SIGKILL
        finally:
            writers.__exit__()


async def test_a_writer_on_another_device_is_refused(replica):
    class Elsewhere(Runtime):
        def uuid(self):
            return "GPU-1234"

    runtime = Elsewhere(torch.device("cpu"), "float32")
    with pytest.raises(StartupError, match="on device GPU-1234, and the pool on cpu"):
        await CacheWriter.connect("encoder", runtime, replica.addresses["cache"], replica.token)


async def test_start_up_stops_if_the_pool_turns_out_to_be_a_copy(config, monkeypatch):
    from cache_daemon import kv_cache as sharing
    from cache_daemon import writer
    from cache_daemon.kv_cache import KVCache

    def copy_pool(handle, epoch):
        kv_cache = sharing.map_kv_cache(handle, epoch)
        return KVCache(kv_cache.cross_kv.clone(), kv_cache.self_kv.clone())

    monkeypatch.setattr(writer, "map_kv_cache", copy_pool)
    async with own_daemon(config) as (address, _):
        arguments = choose_runtime(config), address, "token"
        encoder = await CacheWriter.connect("encoder", *arguments)
        decoder = await CacheWriter.connect("decoder", *arguments)
        encoder.leave_mark()
        with pytest.raises(StartupError, match="decoder cannot read what the encoder wrote"):
            await decoder.expect_mark("encoder")
        await asyncio.gather(encoder.close(), decoder.close())


async def test_internal_calls_need_the_token(replica):
    async with ReplicaClient(replica.addresses, "wrong") as client:
        for stub in (client.cache, client.encoder, client.decoder):
            with pytest.raises(grpc.RpcError) as error:
                await stub.GetStats(GetStatsRequest(), metadata=client.metadata)
            assert error.value.code() == grpc.StatusCode.UNAUTHENTICATED
