"""What an executor runs: a worker hosts one service, and keeps its log for the launcher."""

import asyncio
import collections
import importlib
import logging
import os
import threading
from typing import Any, ClassVar

from model_runtime.config import ReplicaConfig
from slotstream_protos.transport import RunningService

LogLine = tuple[int, str]  # its level and its text

_PACKAGES = ("slotstream", "cache_daemon", "encoder_svc", "decoder_svc", "model_runtime")
_MAX_UNREAD_LINES = 10_000


def log_to(handler: logging.Handler) -> None:
    """Sends `handler` our own lines from INFO up, and the libraries' warnings."""
    logging.getLogger().addHandler(handler)
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(logging.INFO)


def log_to_stderr(*, times: bool = True) -> None:
    """Logs to standard error, unless the program has already chosen where its log goes."""
    if logging.getLogger().handlers:
        return
    handler = logging.StreamHandler()
    layout = "%(asctime)s %(levelname)-7s %(message)s" if times else "%(message)s"
    handler.setFormatter(logging.Formatter(layout, "%Y-%m-%d %H:%M:%S"))
    log_to(handler)


class LogBuffer(logging.Handler):
    """Keeps this process's lines, from any thread, apart from all that Ray itself prints."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: collections.deque[LogLine] = collections.deque(maxlen=_MAX_UNREAD_LINES)
        self._written = threading.Event()
        log_to(self)

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append((record.levelno, self.format(record)))
        self._written.set()

    async def read(self) -> list[LogLine]:
        """Returns the unread lines, or after a while none: the reader may have died."""
        await asyncio.to_thread(self._written.wait, 5.0)
        self._written.clear()
        return [self._lines.popleft() for _ in range(len(self._lines))]


class Worker:
    def __init__(self) -> None:
        self._log = LogBuffer()

    async def read_log(self) -> list[LogLine]:
        return await self._log.read()


class ServiceWorker(Worker):
    """Hosts one service of a replica. A restarted supervisor gets the same answers again."""

    role: ClassVar[str]
    module: ClassVar[str]

    def __init__(self) -> None:
        super().__init__()
        # It would overrule the replica's own settings, which Ray can add but not take away.
        os.environ.pop("OMP_WAIT_POLICY", None)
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
