"""The server that a command works with: a running one, or services started for this call."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

import typer

from slotstream.client.asynchronous import AsyncClient
from slotstream.client.blocking import Client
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
        """Services started for this call serve just the one model."""
        return self.model if self.server else None

    @contextmanager
    def open(self, client: type[AnyClient]) -> Iterator[AnyClient]:
        if self.server:
            yield client(self.server, api_key=self.api_key, tls=self.tls)
            return
        from slotstream.launcher.foreground import local_service

        settings = self._local_settings()
        with local_service(settings) as service:
            yield client(service.address, api_key=settings.api_keys[0])

    def _local_settings(self) -> Settings:
        """Variables still set limits and threads, but not how a private service is reached."""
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
