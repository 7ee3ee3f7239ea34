"""Starts the encoder, and answers the calls of encoder.proto."""

import asyncio
import contextlib
import os

from cache_daemon.kv_cache import KVCache
from cache_daemon.service import serve
from cache_daemon.writer import CacheWriter
from encoder_svc.batcher import Batcher
from encoder_svc.layers import EncoderInput
from encoder_svc.models import load_encoder
from encoder_svc.runner import EncoderRunner, start_encoder_runner
from model_runtime.checkpoint import open_checkpoint
from model_runtime.config import ReplicaConfig
from model_runtime.devices import Runtime, choose_runtime, compute_thread
from model_runtime.machine import own_memory
from model_runtime.priority import Priority, Ticket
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
        thread = compute_thread("encoder", config, runtime)
        stack.push_async_callback(asyncio.to_thread, thread.shutdown)
        runner = await loop.run_in_executor(thread, _warm_runner, config, runtime, writer.kv_cache)
        writer.leave_mark()
        batcher = Batcher(runner, writer, thread)
        writer.on_contention = lambda priority, _: batcher.thread.yield_to(priority)
        stack.callback(spawn(batcher.run(), "the encoder", writer.break_down).cancel)
        return await serve(EncoderService(batcher), encoder_pb2, writer.broken, host, token, stack)


def _warm_runner(config: ReplicaConfig, runtime: Runtime, kv_cache: KVCache) -> EncoderRunner:
    model = load_encoder(config, open_checkpoint(config.source), runtime, kv_cache)
    return start_encoder_runner(model, kv_cache, runtime)


class EncoderService:
    def __init__(self, batcher: Batcher) -> None:
        self._batcher = batcher

    async def encode(self, request: encoder_pb2.EncodeRequest) -> encoder_pb2.EncodeResponse:
        window = EncoderInput(request.media, request.full)
        ticket = Ticket(Priority(request.ticket.priority), request.ticket.client)
        content = await self._batcher.encode(request.lease, window, ticket)
        return encoder_pb2.EncodeResponse(content=content)

    async def get_stats(self, _: GetStatsRequest) -> EncoderStats:
        activity = self._batcher.activity
        stats = EncoderStats(
            busy_seconds=activity.busy_seconds,
            current_seconds=activity.current_seconds,
            pid=os.getpid(),
            memory_bytes=own_memory(),
        )
        stats.MergeFrom(self._batcher.stats)
        return stats
