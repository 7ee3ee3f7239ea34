"""`Engine` and `AsyncEngine`: the two clients, connected to models in this process."""

import asyncio
import os
import weakref
from typing import TYPE_CHECKING, Self, TypedDict, Unpack

import grpc

from model_runtime.config import DeviceChoice, KernelsChoice, PrecisionChoice
from slotstream.client.asynchronous import AsyncClient
from slotstream.client.blocking import Client
from slotstream.distribution import CLIENT_ONLY, HAS_SERVER
from slotstream.errors import SlotstreamError

if TYPE_CHECKING:
    from slotstream.library.connection import LocalConnection

Source = str | os.PathLike[str]


class EngineSettings(TypedDict, total=False):
    """The settings of `slotstream serve` that an engine takes. None leaves one at its default."""

    device: DeviceChoice | None
    precision: PrecisionChoice | None
    kernels: KernelsChoice | None
    slots: int | None
    self_slots: int | None
    compile: bool | None
    cached_tail: bool | None
    threads: int | None
    reuse: bool | None
    windows_in_flight: int | None
    idle_unload: float | None
    max_upload_bytes: int | str | None
    max_audio_seconds: float | None
    max_image_pixels: int | None
    media_memory: int | str | None
    max_requests: int | None
    request_timeout: float | None
    upload_timeout: float | None
    reader_timeout: float | None
    replica_timeout: float | None
    hang_seconds: float | None
    drain_timeout: float | None


class _LoadingEngine(Client):
    """An engine whose models load in the background. Its calls wait for them."""

    _connection: "LocalConnection"

    def __init__(
        self, *models: Source, timeout: float | None = None, **settings: Unpack[EngineSettings]
    ) -> None:
        for name in settings.keys() - EngineSettings.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {name!r}")
        if not HAS_SERVER:
            raise SlotstreamError(grpc.StatusCode.FAILED_PRECONDITION, CLIENT_ONLY)
        from slotstream.library.connection import LocalConnection  # Imports torch.

        self._connection = LocalConnection([os.fspath(m) for m in models], settings, timeout)
        # A notebook cell that runs again drops its old engine without closing it.
        weakref.finalize(self, self._connection.request_close)

    def drain(self) -> None:
        """Refuses new requests, and gives the running ones `drain_timeout` seconds to finish."""
        self._connection.drain()


class Engine(_LoadingEngine):
    """Loads models into this process, and has the calls, results and errors of `Client`.

    A model is a hub name or a folder, or NAME=either; by default it is the server's speech model.
    Calls from several threads are decoded in one batch. `close` frees the models and their cache.
    """

    def __init__(
        self, *models: Source, timeout: float | None = None, **settings: Unpack[EngineSettings]
    ) -> None:
        super().__init__(*models, timeout=timeout, **settings)
        self._connection.wait_warm()


class AsyncEngine(AsyncClient):
    """`Engine` with the calls of `AsyncClient`.

    Its models load in the background: `async with` and every call wait for them.
    """

    _client: _LoadingEngine
    _connection: "LocalConnection"

    def __init__(
        self, *models: Source, timeout: float | None = None, **settings: Unpack[EngineSettings]
    ) -> None:
        self._client = _LoadingEngine(*models, timeout=timeout, **settings)
        self._connection = self._client._connection

    async def __aenter__(self) -> Self:
        try:
            await asyncio.to_thread(self._connection.wait_warm)
        except asyncio.CancelledError:
            self._connection.request_close()
            raise
        return self

    async def drain(self) -> None:
        """Refuses new requests, and gives the running ones `drain_timeout` seconds to finish."""
        await asyncio.to_thread(self._client.drain)
