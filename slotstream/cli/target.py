"""The server that a command works with, running or started for it, and how long to wait for it."""

import random
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

import grpc
import typer

from slotstream.client.asynchronous import AsyncClient
from slotstream.client.blocking import Client
from slotstream.client.connection import Unreachable
from slotstream.errors import SlotstreamError
from slotstream.settings import ModelEntry, Settings, load_settings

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

    @property
    def served_name(self) -> str | None:
        """The model to name in requests: none for a local service, which has just the one."""
        return self.model if self.server else None

    @contextmanager
    def open(self, client: type[AnyClient]) -> Iterator[AnyClient]:
        if self.server:
            yield client(self.server, api_key=self.api_key, tls=self.tls)
            return
        from slotstream.launcher.service import local_service

        settings = self._local_settings()
        with local_service(settings) as service:
            yield client(service.address, api_key=settings.api_keys[0])

    def _local_settings(self) -> Settings:
        """Settings of a private service. Variables set its limits, but not how it is reached."""
        from slotstream.launcher.preflight import default_model

        settings = load_settings(
            device=self.device,
            precision=self.precision,
            host="127.0.0.1",
            port=0,
            http_port=0,
            api_keys=[secrets.token_hex()],
            compile=False,
            replicas=1,
            gateways=1,
            detach=False,
        )
        source = (self.model or "").strip() or default_model(self.kind, settings.device)
        private = dict.fromkeys(["ray_address", "redis_url", "tls_cert", "tls_key"])
        model = ModelEntry.model_validate({"source": source})
        return settings.model_copy(update={"models": (model,), **private})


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
