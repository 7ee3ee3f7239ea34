"""Starts and stops a gateway."""

import asyncio
import contextlib
import logging
import socket

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from model_runtime.tasks import spawn
from slotstream.gateway import ports, rpc
from slotstream.gateway.cluster.directory import Directory, open_directory
from slotstream.gateway.core import Gateway
from slotstream.gateway.http import create_app
from slotstream.gateway.models import ModelRegistry
from slotstream.gateway.speech import vad
from slotstream.settings import Settings
from slotstream_protos.transport import listen

log = logging.getLogger(__name__)

_EXCHANGE_INTERVAL = 0.5
_HEALTH_INTERVAL = 0.1
# For the last events of ended requests to reach their clients.
_DELIVERY_SECONDS = 2.0


async def start_gateway(
    settings: Settings, token: str, name: str = "gateway", peer_host: str = "127.0.0.1"
) -> "RunningGateway":
    """Returns once it listens. It is ready later, when its directory lists ready replicas.

    `name` must be unique in the cluster, and `peer_host` an address of this machine that the
    other gateways can reach.
    """
    ports.check_tls(settings)
    with contextlib.ExitStack() as on_failure:
        grpc_port = on_failure.enter_context(ports.bind(settings.host, settings.port, "--port"))
        http_port = ports.bind(settings.host, settings.http_port, "--http-port")
        on_failure.enter_context(http_port)
        registry = await asyncio.to_thread(ModelRegistry, settings.models)
        if any(model.spec.kind == "speech" for model in registry):
            await asyncio.to_thread(vad.warm_up)
        gateway = Gateway(settings, registry, token, name)
        directory = open_directory(settings.redis_url, token)
        running = RunningGateway(gateway, directory, grpc_port, http_port)
        await running.start(token, peer_host)
        on_failure.pop_all()
    return running


class RunningGateway:
    def __init__(
        self,
        gateway: Gateway,
        directory: Directory,
        grpc_port: socket.socket,
        http_port: socket.socket,
    ) -> None:
        settings = gateway.settings
        self.gateway = gateway
        self.directory = directory
        # The cause, once a background task has failed. Its owner must then replace it.
        self.broken: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._health = health.aio.HealthServicer()
        self._grpc = grpc.aio.server(
            interceptors=[rpc.ReflectionGuard(gateway)], options=ports.GRPC_OPTIONS
        )
        rpc.add_public_services(self._grpc, gateway)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        names = [service.full_name for service in rpc.SERVICES]
        reflection.enable_server_reflection([*names, health.SERVICE_NAME], self._grpc)
        self.address = ports.hand_to_grpc(grpc_port, self._grpc, settings)
        self.http_address = ports.join_address(settings.host, http_port.getsockname()[1])
        self._http = ports.HttpServer(create_app(gateway), settings)
        self._http_port = http_port
        self._peer_server: grpc.aio.Server | None = None
        self._reported: dict[str, bool] = {}
        self._ready = asyncio.Event()
        self._stopped = False

    async def start(self, token: str, peer_host: str) -> None:
        peer_address = ""
        if self.gateway.settings.redis_url:
            self._peer_server, peer_address = await listen(
                lambda server: rpc.add_peer_service(server, self.gateway.own_requests),
                peer_host,
                token,
            )
        await self._report_health()
        await self._grpc.start()
        self._http_task = spawn(self._http.serve([self._http_port]), "HTTP", self._break)
        self._loops = [
            spawn(self._keep_exchanging(peer_address), "the directory's loop", self._break),
            spawn(self._keep_reporting(), "the health loop", self._break),
        ]

    async def wait_ready(self) -> None:
        await self._ready.wait()

    async def drain(self) -> None:
        """Refuses new requests, and gives the running ones `drain_timeout` seconds to finish."""
        await self.gateway.drain(self.gateway.settings.drain_timeout)
        await self._report_health()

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
        self._http.should_exit = True
        await asyncio.gather(self._grpc.stop(_DELIVERY_SECONDS), asyncio.wait([self._http_task]))
        if self._peer_server:
            await self._peer_server.stop(None)
        await self.gateway.close()
        await self.directory.withdraw(self.gateway.name)
        await self.directory.close()

    async def _keep_exchanging(self, peer_address: str) -> None:
        while not self._stopped:
            try:
                await self.gateway.exchange(self.directory, peer_address)
            except Exception:  # Were this loop to end, no replica would ever be replaced.
                log.exception("the directory could not be read")
            await asyncio.sleep(_EXCHANGE_INTERVAL if self._ready.is_set() else _HEALTH_INTERVAL)

    def _break(self, cause: str) -> None:
        if not self.broken.done():
            self.broken.set_result(cause)

    async def _keep_reporting(self) -> None:
        while True:
            await self._report_health()
            await asyncio.sleep(_HEALTH_INTERVAL)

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
