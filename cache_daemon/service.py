"""The cache daemon's gRPC service: leases for gateways, attachments for writers."""

import asyncio
import logging

from cache_daemon.daemon import CacheService
from cache_daemon.memory import free_memory, plan_memory
from model_runtime.checkpoint import open_checkpoint
from model_runtime.config import ReplicaConfig
from model_runtime.devices import choose_runtime
from slotstream_protos.internal import cache_pb2_grpc
from slotstream_protos.transport import RunningService, listen

log = logging.getLogger(__name__)


async def start(config: ReplicaConfig, host: str, token: str) -> RunningService:
    daemon = await asyncio.to_thread(_allocate, config)
    server, address = await listen(
        lambda server: cache_pb2_grpc.add_CacheServicer_to_server(daemon, server), host, token
    )

    async def stop() -> None:
        daemon.close()
        await server.stop(None)

    return RunningService(address, asyncio.get_running_loop().create_future(), stop)


def _allocate(config: ReplicaConfig) -> "CacheService":
    runtime = choose_runtime(config)
    spec = open_checkpoint(config.source, weights=False).spec
    plan = plan_memory(config, spec, runtime, free_memory(runtime))
    log.info("%s on %s in %s: %s", config.name, runtime.device, runtime.precision, plan.describe())
    return CacheService(config, plan.layout, runtime)
