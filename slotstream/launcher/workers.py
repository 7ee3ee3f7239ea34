"""What runs in a worker: one service, and a buffer that carries its log to the launcher."""

import asyncio
import collections
import importlib
import logging
import os
import threading
from dataclasses import dataclass
from typing import Any, ClassVar

from model_runtime.config import StartupError
from slotstream_protos.transport import RunningService

_PACKAGES = ("slotstream", "cache_daemon", "encoder_svc", "decoder_svc", "model_runtime")
_MAX_UNREAD_LINES = 10_000


@dataclass(frozen=True)
class LogLine:
    level: int
    text: str


def log_to(handler: logging.Handler) -> None:
    """Sends `handler` our own lines from INFO up, and the libraries' warnings."""
    logging.getLogger().addHandler(handler)
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(logging.INFO)


def log_to_stderr(*, times: bool = True) -> None:
    """Does nothing in a program that has already chosen where its log goes."""
    if logging.getLogger().handlers:
        return
    handler = logging.StreamHandler()
    layout = "%(asctime)s %(levelname)-7s %(message)s" if times else "%(message)s"
    handler.setFormatter(logging.Formatter(layout, "%Y-%m-%d %H:%M:%S"))
    log_to(handler)


class LogBuffer(logging.Handler):
    """Keeps this process's lines, from any thread, until they are read."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: collections.deque[LogLine] = collections.deque(maxlen=_MAX_UNREAD_LINES)
        self._written = threading.Event()
        log_to(self)

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(LogLine(record.levelno, self.format(record)))
        self._written.set()

    async def read(self) -> list[LogLine]:
        """May return no lines: a reader that has died must not wait here for ever."""
        await asyncio.to_thread(self._written.wait, 5.0)
        self._written.clear()
        return [self._lines.popleft() for _ in range(len(self._lines))]


@dataclass(frozen=True)
class ServiceStarted:
    address: str
    # Its replica's count when the actor started, kept for a supervisor that has been restarted.
    restarts: int


@dataclass(frozen=True)
class StartFailed:
    cause: str


class Worker:
    def __init__(self) -> None:
        self._log = LogBuffer()

    async def read_log(self) -> list[LogLine]:
        """Waits for lines that have not been read."""
        return await self._log.read()


class ServiceWorker(Worker):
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

    async def start(self, restarts: int, *arguments: Any) -> ServiceStarted | StartFailed:
        """Returns once the service is warm. A second call gives the first one's result."""
        try:
            if self._starting is None:
                self._restarts = restarts
                service = importlib.import_module(self.module)
                self._starting = asyncio.create_task(service.start(*arguments))
            return ServiceStarted((await asyncio.shield(self._starting)).address, self._restarts)
        except StartupError as error:
            return StartFailed(str(error))

    async def broken(self) -> str:
        """Waits until the service can no longer work, and says why."""
        assert self._starting is not None
        return await asyncio.shield((await self._starting).broken)


class CacheDaemonWorker(ServiceWorker):
    role = "cache daemon"
    module = "cache_daemon.service"


class EncoderWorker(ServiceWorker):
    role = "encoder"
    module = "encoder_svc.service"


class DecoderWorker(ServiceWorker):
    role = "decoder"
    module = "decoder_svc.service"
