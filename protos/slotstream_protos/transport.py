"""Internal: servers and channels for calls between the services, closed by a shared token."""

import asyncio
import hmac
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import grpc

_TOKEN_HEADER = "slotstream-token"
_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    # Pings find a peer that is stopped, or whose machine is gone, and so end its leases.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
]


def token_metadata(token: str) -> tuple[tuple[str, str], ...]:
    """What every internal call passes as `metadata`."""
    return ((_TOKEN_HEADER, token),)


def open_channel(address: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(address, options=_OPTIONS)


class _TokenCheck(grpc.aio.ServerInterceptor):
    def __init__(self, token: str) -> None:
        self._token = token.encode()

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        offered = str(dict(details.invocation_metadata).get(_TOKEN_HEADER, ""))
        if hmac.compare_digest(offered.encode(), self._token):
            return await continuation(details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(_: object, context: Any) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "this port is internal to Slotstream")


@dataclass(frozen=True)
class RunningService:
    """A service that is warm and listening."""

    address: str
    # Gets the cause if the service can no longer work. Its process must then be replaced.
    broken: asyncio.Future[str]
    stop: Callable[[], Awaitable[None]]


async def listen(
    register: Callable[[grpc.aio.Server], None], host: str, token: str
) -> tuple[grpc.aio.Server, str]:
    """Starts a server on a free port of `host`, and returns it with its address."""
    server = grpc.aio.server(
        interceptors=[_TokenCheck(token)], options=[*_OPTIONS, ("grpc.so_reuseport", 0)]
    )
    register(server)
    port = server.add_insecure_port(f"{host}:0")
    await server.start()
    return server, f"{host}:{port}"
