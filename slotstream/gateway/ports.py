"""Opens the public ports, with or without TLS."""

import asyncio
import contextlib
import os
import socket
import ssl
from collections.abc import Iterator
from typing import Any

import grpc
import h11
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from model_runtime.config import StartupError
from model_runtime.tasks import wait_at_most
from slotstream.gateway.requests.uploads import (
    MAX_APPEND_BYTES,
    MAX_MESSAGE_BYTES,
    MAX_OPTIONS_BYTES,
)
from slotstream.settings import Settings

_HEAD_SECONDS = 20

GRPC_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES + 2 * MAX_OPTIONS_BYTES),
    # Past 1,000 calls that we have not yet seen, gRPC would cancel some without saying why.
    ("grpc.server.max_pending_requests", 50_000),
    ("grpc.server.max_pending_requests_hard_limit", 50_000),
    # Finds a client that has vanished, and lets clients look for us in the same way.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.ping_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
]


def join_address(host: str, port: int) -> str:
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"


def public_ports(settings: Settings) -> dict[str, int]:
    """Returns the ports to listen on, by the name of their setting."""
    ports = {name: getattr(settings, name) for name in ("port", "http_port", "wyoming_port")}
    return {name: port for name, port in ports.items() if port is not None}


def bind(host: str, port: int, setting: str, *, shared: bool = False) -> socket.socket:
    """Returns a listening socket. A `shared` one joins the others on a `reserved` port."""
    with _naming_the_cause(host, port, setting):
        listener = socket.create_server(
            (host.strip("[]"), port), family=_family(host), backlog=1024, reuse_port=shared
        )
    # Connections inherit it. asyncio sets it only on sockets that it made itself.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextlib.contextmanager
def reserved(settings: Settings) -> Iterator[Settings]:
    """Holds the ports for several gateways to share, and gives the settings with their numbers.

    Nothing listens on the holding sockets, so they get no connections. They refuse another server
    even while no gateway is there.
    """
    host, numbers = settings.host, {}
    with contextlib.ExitStack() as held:
        for name, port in public_ports(settings).items():
            with _naming_the_cause(host, port, name):
                holder = held.enter_context(socket.socket(_family(host)))
                # Only for the bind, which a last run's closing connections would otherwise fail.
                holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                holder.bind((host.strip("[]"), port))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
            # Only after the bind, or that would have joined the sockets of another server.
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            numbers[name] = holder.getsockname()[1]
        yield settings.model_copy(update=numbers)


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


@contextlib.contextmanager
def _naming_the_cause(host: str, port: int, setting: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        raise StartupError(
            f"cannot listen on {join_address(host, port)}: {cause.lower()}; "
            f"choose another --{setting.replace('_', '-')} or --host"
        ) from error


def check_tls(settings: Settings) -> None:
    """gRPC would report a bad certificate as a port that it could not bind."""
    if settings.tls_cert:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
        except OSError as error:
            raise StartupError(
                f"{settings.tls_cert} and {settings.tls_key} are not a readable PEM certificate "
                "and its unencrypted key"
            ) from error


def add_grpc_port(server: grpc.aio.Server, settings: Settings, *, shared: bool) -> str:
    """Makes the server listen, and returns its address."""
    port = settings.port
    if not shared:  # gRPC names no cause when it fails, and cannot take over a socket.
        with bind(settings.host, port, "port") as listener:
            port = listener.getsockname()[1]
    address = join_address(settings.host, port)
    try:
        if settings.tls_cert and settings.tls_key:
            pair = settings.tls_key.read_bytes(), settings.tls_cert.read_bytes()
            server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        else:
            server.add_insecure_port(address)
    except RuntimeError as error:
        raise StartupError(f"cannot listen on {address}; choose another --port") from error
    return address


def _timed_protocol(seconds: float) -> type[asyncio.Protocol]:
    class TimedProtocol(H11Protocol):
        """Closes a connection that trickles a head, or a refused body. uvicorn would wait."""

        _timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._time_head(True)

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            ours, theirs = self.conn.our_state, self.conn.their_state
            refused = ours is h11.DONE and theirs is h11.SEND_BODY
            self._time_head(refused or (theirs is h11.IDLE and bool(self.conn.trailing_data[0])))

        def connection_lost(self, exc: Exception | None) -> None:
            self._time_head(False)
            super().connection_lost(exc)

        def _time_head(self, incomplete: bool) -> None:
            if incomplete:
                self._timer = self._timer or self.loop.call_later(seconds, self.transport.close)
            elif self._timer:
                self._timer.cancel()
                self._timer = None

    return TimedProtocol


class HttpServer(uvicorn.Server):
    def __init__(self, app: Any, settings: Settings) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                http=_timed_protocol(min(_HEAD_SECONDS, settings.upload_timeout)),
                ssl_certfile=settings.tls_cert,
                ssl_keyfile=settings.tls_key,
                lifespan="off",
                log_config=None,
                log_level="warning",  # Below this it logs URLs, in which a client may put its key.
                access_log=False,
                timeout_graceful_shutdown=2,
                # Longer than clients and load balancers keep a connection, or they would send a
                # request just as we close it.
                timeout_keep_alive=130,
                ws_max_size=MAX_APPEND_BYTES * 4 // 3 + (1 << 20),  # base64, and the event's JSON
                ws_per_message_deflate=False,  # It gains little on audio, and costs the gateway.
                # A pong waits behind audio, which is left unread while a replica is away.
                ws_ping_timeout=settings.replica_timeout + 30,
            )
        )
        self._stopping = asyncio.Event()

    def stop(self) -> None:
        self._stopping.set()

    async def main_loop(self) -> None:
        """Renews the Date header each second. uvicorn's own would wake ten times as often."""
        while not self._stopping.is_set():
            await self.on_tick(0)
            await wait_at_most(1, self._stopping.wait())

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the launcher's."""
        yield
