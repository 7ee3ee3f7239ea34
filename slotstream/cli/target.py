"""What a command calls, a server or the library, and how long to wait for a server."""

import gc
import logging
import os
import random
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

import grpc
import typer

from model_runtime.config import StartupError
from slotstream.cli.terminal import INTERRUPTED
from slotstream.client.asynchronous import AsyncClient
from slotstream.client.blocking import Client
from slotstream.client.connection import Unreachable
from slotstream.distribution import CLIENT_ONLY, HAS_SERVER
from slotstream.errors import SlotstreamError
from slotstream.library.engine import AsyncEngine, Engine

AnyClient = TypeVar("AnyClient", Client, AsyncClient)


@dataclass(frozen=True)
class Target:
    kind: Literal["speech", "vision"]
    server: str | None
    model: str | None
    device: str | None
    precision: str | None
    api_key: str | None
    tls: Path | bool
    wait: float | None

    def __post_init__(self) -> None:
        if self.server and (self.device or self.precision):
            raise typer.BadParameter("--device and --precision have no effect with --server")
        if not (self.server or HAS_SERVER):
            raise typer.BadParameter(f"give --server HOST:PORT or SLOTSTREAM_SERVER: {CLIENT_ONLY}")

    @property
    def served_name(self) -> str | None:
        """The model to name in requests: none for the library, which has just the one."""
        return self.model if self.server else None

    @contextmanager
    def open(self, client: type[AnyClient]) -> Iterator[AnyClient]:
        if self.server:
            yield client(self.server, api_key=self.api_key, tls=self.tls)
            return
        try:
            engine = self._start_engine(AsyncEngine if client is AsyncClient else Engine)
        except SlotstreamError as error:
            raise StartupError(error.message) from None
        except KeyboardInterrupt:
            # Python would wait for the threads of a download, and nothing has been written yet.
            os._exit(INTERRUPTED)
        with closing(engine._connection):
            yield cast(AnyClient, engine)

    def _start_engine(self, kind: type[Engine | AsyncEngine]) -> Engine | AsyncEngine:
        """Returns a warm engine, with the process-wide settings that the library may not make."""
        from slotstream.launcher.workers import use_process_environment
        from slotstream.logs import log_to_stderr

        use_process_environment()
        log_to_stderr(times=False)  # The log is progress, with no line for a request.
        logging.getLogger("slotstream.gateway").setLevel(logging.WARNING)
        with _kept_from_collector():
            from slotstream.gateway.media.image import configure_pillow
            from slotstream.launcher.embedded import default_model

        device = (self.device or os.environ.get("SLOTSTREAM_DEVICE", "")).strip().lower()
        source = (self.model or "").strip() or default_model(self.kind, device)
        settings: dict[str, Any] = {"device": self.device, "precision": self.precision}
        engine = kind(source, **settings)
        engine._connection.wait_warm()
        configure_pillow(engine._connection.settings.max_image_pixels)
        return engine


@contextmanager
def _kept_from_collector() -> Iterator[None]:
    """For imports: the collector would walk torch's objects again and again, and once at exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


_WAIT_SECONDS = 600.0
# A server that has never answered is more often mistyped than starting.
_FIRST_CONTACT_SECONDS = 5.0
_PASSING = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.RESOURCE_EXHAUSTED)


class RetryPolicy:
    """Decides how long a run's refused requests wait, counted from its last progress."""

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
