"""The Ray actors. Each hosts one gRPC service, which only its own process imports."""

import asyncio
import importlib
import os
from dataclasses import dataclass
from typing import Any, ClassVar

from model_runtime.config import StartupError
from slotstream.launcher.logs import Line, LogBuffer
from slotstream_protos.transport import RunningService


@dataclass(frozen=True)
class Started:
    address: str
    # Its replica's count when the actor started, kept for a supervisor that has been restarted.
    restarts: int


@dataclass(frozen=True)
class Failed:
    cause: str


class LoggingActor:
    def __init__(self) -> None:
        self._log = LogBuffer()

    async def read_log(self) -> list[Line]:
        """Waits for lines that have not been read."""
        return await self._log.read()


class ServiceActor(LoggingActor):
    role: ClassVar[str]
    module: ClassVar[str]

    def __init__(self) -> None:
        super().__init__()
        # It would overrule the replica's own settings, which Ray can add but not take away.
        os.environ.pop("OMP_WAIT_POLICY", None)
        self._starting: asyncio.Task[RunningService] | None = None
        self._restarts = 0

    async def load(self) -> None:
        """Imports the service, which a writer can do while its daemon is still starting."""
        importlib.import_module(self.module)

    async def start(self, restarts: int, *arguments: Any) -> Started | Failed:
        """Returns once the service is warm. A second call gives the first one's result."""
        try:
            if self._starting is None:
                self._restarts = restarts
                service = importlib.import_module(self.module)
                self._starting = asyncio.create_task(service.start(*arguments))
            return Started((await asyncio.shield(self._starting)).address, self._restarts)
        except StartupError as error:
            return Failed(str(error))

    async def broken(self) -> str:
        """Waits until the service can no longer work, and says why."""
        assert self._starting is not None
        return await asyncio.shield((await self._starting).broken)


class CacheDaemon(ServiceActor):
    role = "cache daemon"
    module = "cache_daemon.service"


class Encoder(ServiceActor):
    role = "encoder"
    module = "encoder_svc.service"


class Decoder(ServiceActor):
    role = "decoder"
    module = "decoder_svc.service"
