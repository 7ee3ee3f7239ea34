"""What an executor runs: a worker, which hosts one service."""

import asyncio
import importlib
import os
from typing import Any, ClassVar

from model_runtime.config import PROCESS_ENVIRONMENT, ReplicaConfig
from slotstream_protos.transport import RunningService


def use_process_environment() -> None:
    """Prepares a process of ours to host the services itself. Call it before torch is imported."""
    os.environ.pop("OMP_WAIT_POLICY", None)  # It would overrule our settings.
    os.environ.update(PROCESS_ENVIRONMENT)


class ServiceWorker:
    """Hosts one service of a replica. A restarted supervisor gets the same answers again."""

    role: ClassVar[str]
    module: ClassVar[str]

    def __init__(self) -> None:
        self._starting: asyncio.Task[RunningService] | None = None

    async def load(self) -> None:
        """Imports the service, which a writer can do while its daemon is still starting."""
        self._service = importlib.import_module(self.module)

    async def start(self, restarts: int, *arguments: Any) -> tuple[str, int]:
        """Returns the warm service's address, and its replica's `restarts` at the first call."""
        if self._starting is None:
            self._restarts = restarts
            self._starting = asyncio.create_task(self._service.start(*arguments))
        return (await asyncio.shield(self._starting)).address, self._restarts

    async def broken(self) -> str:
        """Waits until the service can no longer work, and says why."""
        assert self._starting is not None
        return await asyncio.shield((await self._starting).broken)

    async def stop(self) -> None:
        """Ends the service, or its start. Only a worker that cannot be killed needs this."""
        if (starting := self._starting) is not None:
            starting.cancel()
            await asyncio.wait([starting])
            if not (starting.cancelled() or starting.exception()):
                await starting.result().stop()
            from model_runtime.devices import release_memory

            self._starting = starting = None
            await asyncio.to_thread(release_memory)


class CacheDaemonWorker(ServiceWorker):
    role = "cache daemon"
    module = "cache_daemon.service"
    _free: int | None = None

    async def free_memory(self, config: ReplicaConfig) -> int:
        """Returns the bytes that were free on the device before this daemon allocated any."""
        if self._free is None:
            from cache_daemon.memory import free_memory
            from model_runtime.devices import choose_runtime

            self._free = await asyncio.to_thread(lambda: free_memory(choose_runtime(config)))
        return self._free


class EncoderWorker(ServiceWorker):
    role = "encoder"
    module = "encoder_svc.service"


class DecoderWorker(ServiceWorker):
    role = "decoder"
    module = "decoder_svc.service"


Role = type[ServiceWorker]
ROLES = CacheDaemonWorker, EncoderWorker, DecoderWorker
