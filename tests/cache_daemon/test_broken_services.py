"""A bug in a service's background work must break the service, not leave it looking healthy."""

import asyncio
import contextlib

import grpc
import pytest

from benchmarks import random_models
from benchmarks.processes import ReplicaClient
from cache_daemon import service as cache_service
from cache_daemon.allocator import SlotAllocator
from cache_daemon.writer import CacheWriter
from encoder_svc import service as encoder_service
from encoder_svc.batcher import Batcher
from model_runtime.checkpoint import open_checkpoint
from model_runtime.config import ReplicaConfig
from slotstream_protos.v1.admin_pb2 import GetStatsRequest


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = random_models.whisper_toy(tmp_path_factory.mktemp("toy"))
    return ReplicaConfig("toy", str(folder), "cpu", "float32", slots=1, compile=False)


@pytest.mark.parametrize(
    ("owner", "method", "role"),
    [
        (Batcher, "_take", "encoder"),
        (CacheWriter, "_handle", "encoder"),
        (SlotAllocator, "attach", "cache"),
    ],
)
async def test_a_failed_task_breaks_its_service(config, owner, method, role, monkeypatch, caplog):
    def fail(*_):
        raise KeyError("planted")

    media = random_models.random_media(open_checkpoint(config.source).spec, 0)
    async with contextlib.AsyncExitStack() as stack:
        cache = await cache_service.start(config, "127.0.0.1", "token")
        stack.push_async_callback(cache.stop)
        encoder = await encoder_service.start(config, "127.0.0.1", "token", cache.address)
        stack.push_async_callback(encoder.stop)
        addresses = {"cache": cache.address, "encoder": encoder.address, "decoder": cache.address}
        client = await stack.enter_async_context(ReplicaClient(addresses, "token"))
        granted = await stack.enter_async_context(client.lease("doomed"))
        monkeypatch.setattr(owner, method, fail)
        encoding = asyncio.create_task(client.encode(granted, media))
        stack.push_async_callback(asyncio.gather, encoding, return_exceptions=True)
        stack.callback(encoding.cancel)

        broken = {"cache": cache, "encoder": encoder}[role].broken
        assert "planted" in await asyncio.wait_for(asyncio.shield(broken), 10)
        assert 'raise KeyError("planted")' in caplog.text
        with pytest.raises(grpc.RpcError, match="planted") as refused:
            await getattr(client, role).GetStats(GetStatsRequest(), metadata=client.metadata)
        assert refused.value.code() == grpc.StatusCode.UNAVAILABLE
