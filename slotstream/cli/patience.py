"""Decides whether, and how long, to wait for a server that turned a request away."""

import random
import time
from collections.abc import Callable

import grpc

from slotstream.client.connection import Unreachable
from slotstream.errors import SlotstreamError

_WAIT_SECONDS = 600.0
# A server that has never answered is more often mistyped than starting.
_FIRST_CONTACT_SECONDS = 5.0
_PASSING = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.RESOURCE_EXHAUSTED)


class Patience:
    """Shared by a run's requests. The wait is counted from the last sign of progress."""

    def __init__(self, seconds: float | None, say: Callable[[str], None]) -> None:
        self._seconds = seconds
        self._say = say
        self._answered = False
        self._waiting_since: float | None = None
        self._told: set[grpc.StatusCode] = set()

    def progressed(self) -> None:
        self._answered = True
        self._waiting_since = None

    def delay(self, error: SlotstreamError) -> float:
        """Seconds until the next try. Raises the error if there should be none."""
        if error.code not in _PASSING:
            raise error
        self._answered |= not isinstance(error, Unreachable)
        if self._waiting_since is None:
            self._waiting_since = time.monotonic()
        waited = time.monotonic() - self._waiting_since
        default = _WAIT_SECONDS if self._answered else _FIRST_CONTACT_SECONDS
        if waited >= (default if self._seconds is None else self._seconds):
            raise error
        if self._answered and error.code not in self._told:
            self._told.add(error.code)
            self._say(f"waiting: {error}")
        return min(0.25 + waited / 4, 3.0) * random.uniform(0.5, 1)
