"""The three services as processes of their own, which share the pool through CUDA IPC."""

import asyncio
from pathlib import Path

import grpc
import pytest

from benchmarks.oracle import Oracle
from benchmarks.processes import ReplicaClient, ReplicaProcesses
from benchmarks.random_models import random_media, start_prompt
from model_runtime.checkpoint import open_checkpoint
from model_runtime.config import ReplicaConfig
from slotstream_protos.internal.cache_pb2 import EvictRequest
from slotstream_protos.v1.admin_pb2 import GetStatsRequest
from tests.support.decoding import expected_tokens

pytestmark = pytest.mark.gpu

OPTIONS = {"max_new_tokens": 12, "no_repeat_ngram_size": 1}


def test_processes_share_the_pool_through_eviction_and_a_killed_decoder(folder):
    oracle = Oracle(open_checkpoint(str(folder)), "cuda")
    prompt = start_prompt(oracle.spec)
    windows = [random_media(oracle.spec, seed) for seed in range(12)]
    encoded = oracle.encode_each(windows)
    expected = [expected_tokens(oracle, one, prompt, OPTIONS) for one in encoded]
    assert len({tuple(tokens) for tokens in expected}) > 1  # Or a wrong slot would go unseen.

    async def generate_all(client, name):
        calls = (client.generate(f"{name}{i}", w, prompt, **OPTIONS) for i, w in enumerate(windows))
        return await asyncio.gather(*calls, return_exceptions=True)

    async def evict_some(client):
        for i in range(0, 12, 2):
            await asyncio.sleep(0.02)
            await client.cache.Evict(EvictRequest(request_ids=[f"b{i}"]), metadata=client.metadata)

    async def exercise():
        async with ReplicaClient(replica.addresses, replica.token) as client:
            assert await generate_all(client, "a") == expected
            results, _ = await asyncio.gather(generate_all(client, "b"), evict_some(client))
            for i, result in enumerate(results):
                if i % 2 or not isinstance(result, grpc.RpcError):
                    assert result == expected[i]
            request = GetStatsRequest()
            decoder = await client.decoder.GetStats(request, metadata=client.metadata)
            assert (decoder.mode, decoder.attention) == ("cuda-graphs", "triton")
            encoder = await client.encoder.GetStats(request, metadata=client.metadata)
            assert encoder.mode == "cuda-graphs"
            assert encoder.batches < encoder.windows

    async def kill_the_decoder_at_work():
        client = ReplicaClient(replica.addresses, replica.token)
        async with client, client.lease("victim") as granted:
            await client.encode(granted, windows[0])
            await client.decode(granted, prompt, min_new_tokens=400).read()
            replica.processes["decoder"].kill()

    files_before = set(Path("/dev/shm").iterdir())
    config = ReplicaConfig("m", str(folder), "cuda", "float32", 5, 5, compile=False)
    with ReplicaProcesses(config) as replica:
        asyncio.run(exercise())
        asyncio.run(kill_the_decoder_at_work())
        replica.start("decoder")
        asyncio.run(exercise())
    left = set(Path("/dev/shm").iterdir()) - files_before
    assert not [path for path in left if path.name.startswith(("torch_", "cuda."))]
