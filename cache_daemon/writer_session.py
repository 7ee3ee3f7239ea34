"""What the daemon knows of each encoder and decoder that is connected to it."""

import asyncio
import contextlib
import logging
import os

import psutil

from cache_daemon.allocator import Lease
from slotstream_protos.internal import cache_pb2

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.02


class WriterSession:
    """The daemon's view of an encoder or decoder: its connection, and the process behind it."""

    def __init__(self, hello: cache_pb2.Hello) -> None:
        self.role = hello.role
        self.in_process = hello.pid == os.getpid()
        self.outbox: asyncio.Queue[cache_pb2.DaemonMessage | None] = asyncio.Queue()
        # psutil remembers when it started, and so never signals a later process with its id.
        self._process = psutil.Process(hello.pid)

    def send(self, message: cache_pb2.DaemonMessage) -> None:
        self.outbox.put_nowait(message)

    async def kill(self, reason: str) -> None:
        """Kills the process and waits for its death: nothing less proves that its writes ended."""
        if not self._is_dead():
            log.warning("Killing the %s (process %d): %s", self.role, self._process.pid, reason)
            with contextlib.suppress(psutil.NoSuchProcess):
                self._process.kill()
        while not self._is_dead():
            await asyncio.sleep(_POLL_SECONDS)

    def _is_dead(self) -> bool:
        process = self._process
        try:
            # A process shows as a zombie while its other threads are still ending.
            gone = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
            return gone or not process.is_running()
        except psutil.NoSuchProcess:
            return True


def is_encoding(lease: Lease) -> bool:
    return any(
        isinstance(writer, WriterSession) and writer.role == "encoder" for writer in lease.writers
    )
