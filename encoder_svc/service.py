"""Starts the encoder, and answers the calls of encoder.proto."""

import asyncio
import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

from cache_daemon.kv_cache import KVCache
from cache_daemon.service import serve
from cache_daemon.writer import CacheWriter
from encoder_svc.batcher import BATCH_LIMIT, Batcher
from encoder_svc.layers import EncoderInput, EncoderModel
from encoder_svc.models import load_encoder
from model_runtime.checkpoint import open_checkpoint
from model_runtime.config import ReplicaConfig
from model_runtime.devices import Runtime, choose_runtime, use_threads
from model_runtime.tasks import spawn
from slotstream_protos.internal import encoder_pb2
from slotstream_protos.transport import RunningService
from slotstream_protos.v1.admin_pb2 import EncoderStats, GetStatsRequest


async def start(config: ReplicaConfig, host: str, token: str, cache_address: str) -> RunningService:
    loop = asyncio.get_running_loop()
    runtime = choose_runtime(config)
    async with contextlib.AsyncExitStack() as stack:
        writer = await CacheWriter.connect("encoder", runtime, cache_address, token)
        stack.push_async_callback(writer.close)
        thread = ThreadPoolExecutor(1, "encoder", use_threads, (config,))
        stack.push_async_callback(asyncio.to_thread, thread.shutdown)
        encoder = await loop.run_in_executor(
            thread, _warm_encoder, config, runtime, writer.kv_cache
        )
        writer.leave_mark()
        batcher = Batcher(encoder, writer, runtime, thread)
        stack.callback(spawn(batcher.run(), "the encoder", writer.break_down).cancel)
        return await serve(EncoderService(batcher), encoder_pb2, writer.broken, host, token, stack)


def _warm_encoder(config: ReplicaConfig, runtime: Runtime, kv_cache: KVCache) -> EncoderModel:
    encoder = load_encoder(config, open_checkpoint(config.source), runtime, kv_cache)
    # The largest batch, so that memory which is short is short now.
    encoded = encoder.encode([encoder.blank()] * BATCH_LIMIT[runtime.device.type])
    encoder.write(encoded.select([0]), [kv_cache.scratch_cross])
    runtime.synchronize()
    return encoder


class EncoderService:
    def __init__(self, batcher: Batcher) -> None:
        self._batcher = batcher

    async def encode(self, request: encoder_pb2.EncodeRequest) -> encoder_pb2.EncodeResponse:
        window = EncoderInput(request.media, request.full)
        content = await self._batcher.encode(request.lease, window, request.urgent)
        return encoder_pb2.EncodeResponse(content=content)

    async def get_stats(self, _: GetStatsRequest) -> EncoderStats:
        activity = self._batcher.activity
        stats = EncoderStats(
            busy_seconds=activity.busy_seconds,
            current_seconds=activity.current_seconds,
            pid=os.getpid(),
        )
        stats.MergeFrom(self._batcher.stats)
        return stats
