"""Carries the actors' log lines to the launcher, apart from everything that Ray itself prints."""

import asyncio
import collections
import logging
import threading
from dataclasses import dataclass

_PACKAGES = ("slotstream", "cache_daemon", "encoder_svc", "decoder_svc", "model_runtime")
_MAX_UNREAD_LINES = 10_000


@dataclass(frozen=True)
class Line:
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
        self._lines: collections.deque[Line] = collections.deque(maxlen=_MAX_UNREAD_LINES)
        self._written = threading.Event()
        log_to(self)

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(Line(record.levelno, self.format(record)))
        self._written.set()

    async def read(self) -> list[Line]:
        """May return no lines: a reader that has died must not wait here for ever."""
        await asyncio.to_thread(self._written.wait, 5.0)
        self._written.clear()
        return [self._lines.popleft() for _ in range(len(self._lines))]
