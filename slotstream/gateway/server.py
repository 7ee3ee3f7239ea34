"""Starts and stops a gateway."""

import asyncio
import contextlib
import logging

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from model_runtime.machine import return_freed_memory
from model_runtime.tasks import spawn, wait_at_most
from slotstream.gateway import ports, rpc
from slotstream.gateway.cluster.directory import Directory, open_directory
from slotstream.gateway.cluster.folder import FolderDirectory
from slotstream.gateway.core import Gateway
from slotstream.gateway.http import create_app
from slotstream.gateway.media.image import configure_pillow
from slotstream.gateway.models import ModelRegistry
from slotstream.gateway.speech import vad
from slotstream.settings import Settings
from slotstream_protos.transport import listen

log = logging.getLogger(__name__)

_EXCHANGE_INTERVAL = 0.5
_UNREADY_INTERVAL = 0.1
# For the last events of ended requests to reach their clients.
_DELIVERY_SECONDS = 2.0
_JOIN_SECONDS = 10.0
_WORTH_RETURNING = 40 << 20  # bytes


async def start_gateway(
    settings: Settings,
    token: str,
    name: str = "gateway",
    peer_host: str = "127.0.0.1",
    folder: str = "",
) -> "RunningGateway":
    """Returns once it listens. It is ready later, when its directory lists ready replicas.

    `name` must be unique in the cluster, and `peer_host` an address of this machine that the
    other gateways can reach. Gateways with the same `folder` share their ports.
    """
    ports.check_tls(settings)
    configure_pillow(settings.max_image_pixels)
    registry = await asyncio.to_thread(ModelRegistry, settings)
    if any(model.spec.kind == "speech" for model in registry):
        await asyncio.to_thread(vad.warm_up)
    shared = FolderDirectory(folder) if folder else None
    gateway = Gateway(settings, registry, token, name, shared)
    directory = shared or open_directory(settings.redis_url, token)
    running = RunningGateway(gateway, directory, shares_ports=bool(shared))
    await running.start(token, peer_host)
    return running


class RunningGateway:
    address: str
    http_address: str
    wyoming_address: str  # only with its port

    def __init__(self, gateway: Gateway, directory: Directory, *, shares_ports: bool) -> None:
        settings = gateway.settings
        self.gateway = gateway
        self.directory = directory
        # The cause, once a background task has failed. Its owner must then replace it.
        self.broken: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._shares_ports = shares_ports
        self._health = health.aio.HealthServicer()
        self._grpc = grpc.aio.server(
            interceptors=[rpc.ReflectionGuard(gateway)],
            options=[*ports.GRPC_OPTIONS, ("grpc.so_reuseport", int(shares_ports))],
        )
        rpc.add_public_services(self._grpc, gateway)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        names = [service.full_name for service in rpc.SERVICES]
        reflection.enable_server_reflection([*names, health.SERVICE_NAME], self._grpc)
        self._http = ports.HttpServer(create_app(gateway), settings)
        self._extras = contextlib.AsyncExitStack()
        self._peer_server: grpc.aio.Server | None = None
        self._peer_address = ""
        self._reported: dict[str, bool] = {}
        self._ready = asyncio.Event()
        self._stopped = False

    async def start(self, token: str, peer_host: str) -> None:
        if self._shares_ports or self.gateway.settings.redis_url:
            self._peer_server, self._peer_address = await listen(
                lambda server: rpc.add_peer_service(server, self.gateway.own_requests),
                peer_host,
                token,
            )
        await self._report_health()
        self._loops = [
            spawn(self._keep_exchanging(), "the directory's loop", self._break),
            spawn(self._keep_reporting(), "the health loop", self._break),
        ]
        if self._shares_ports:  # Once it listens, it gets clients that the others could serve.
            await wait_at_most(_JOIN_SECONDS, self._ready.wait())
        await self._listen()

    async def wait_ready(self) -> None:
        await self._ready.wait()
        if self._shares_ports:  # So that the first admin call covers gateways that came later.
            await self.gateway.exchange(self.directory, self._peer_address)

    async def drain(self) -> None:
        """Refuses new requests, and gives the running ones `drain_timeout` seconds to finish."""
        draining = self.gateway.drain(self.gateway.settings.drain_timeout)
        await asyncio.gather(draining, self._report_health())

    async def stop(self) -> None:
        """Ends whatever still runs with UNAVAILABLE."""
        if self._stopped:
            return
        self._stopped = True
        await self.gateway.drain(0)
        for loop in self._loops:
            loop.cancel()
        await asyncio.wait(self._loops)
        await self._report_health()
        self._http.stop()
        await asyncio.gather(self._grpc.stop(_DELIVERY_SECONDS), asyncio.wait([self._http_task]))
        await self._extras.aclose()
        if self._peer_server:
            await self._peer_server.stop(None)
        await self.gateway.close()
        await self.directory.withdraw(self.gateway.name)
        await self.directory.close()

    async def _listen(self) -> None:
        settings, shared = self.gateway.settings, self._shares_ports
        http_port = ports.bind(settings.host, settings.http_port, "http_port", shared=shared)
        self.http_address = ports.join_address(settings.host, http_port.getsockname()[1])
        self._http_task = spawn(self._http.serve([http_port]), "HTTP", self._break)
        self.address = ports.add_grpc_port(self._grpc, settings, shared=shared)
        await self._grpc.start()
        if settings.wyoming_port is not None:
            from slotstream.gateway.wyoming import WyomingServer

            listener = ports.bind(
                settings.host, settings.wyoming_port, "wyoming_port", shared=shared
            )
            self.wyoming_address = ports.join_address(settings.host, listener.getsockname()[1])
            wyoming = WyomingServer(self.gateway)
            await wyoming.start(listener)
            self._extras.push_async_callback(wyoming.stop)
            log.warning(
                "Wyoming is on %s. It has no keys and no TLS: whoever reaches it can transcribe.",
                self.wyoming_address,
            )

    async def _keep_exchanging(self) -> None:
        while not self._stopped:
            try:
                await self.gateway.exchange(self.directory, self._peer_address)
            except Exception:  # Were this loop to end, no replica would ever be replaced.
                log.exception("the directory could not be read")
            if self.gateway.budgets.memory.burst_has_ended(_WORTH_RETURNING):
                await asyncio.to_thread(return_freed_memory)
            await asyncio.sleep(_EXCHANGE_INTERVAL if self._ready.is_set() else _UNREADY_INTERVAL)

    def _break(self, cause: str) -> None:
        if not self.broken.done():
            self.broken.set_result(cause)

    async def _keep_reporting(self) -> None:
        while True:
            await self._report_health()
            await self.gateway.changed()

    async def _report_health(self) -> None:
        ready = self.gateway.ready
        serving = {
            "": ready,
            "slotstream.v1.Speech": self.gateway.serves("speech"),
            "slotstream.v1.Vision": self.gateway.serves("vision"),
            "slotstream.v1.Models": True,
            "slotstream.v1.Admin": True,
        }
        statuses = health_pb2.HealthCheckResponse
        for service, now in serving.items() - self._reported.items():
            await self._health.set(service, statuses.SERVING if now else statuses.NOT_SERVING)
        self._reported = serving
        if ready:
            self._ready.set()
        else:
            self._ready.clear()
