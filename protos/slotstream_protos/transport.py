"""Internal: links between the services. They use gRPC and a shared token, or direct calls."""

import asyncio
import contextlib
import hmac
import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import grpc

# The host of services that open no port. Only their own event loop can call them.
IN_PROCESS = "inproc"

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


class CallFailed(Exception):
    """A call to a service ended with this status."""

    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        super().__init__(f"{code.name}: {details}")
        self.code = code
        self.details = details


class CallHandler(Protocol):
    """The calls of one service, by their names in its .proto. Every failure is a CallFailed."""

    async def call(self, method: str, request: Any) -> Any: ...

    def stream(self, method: str, request: Any) -> AsyncGenerator[Any, None]:
        """Yields the responses. Closing it cancels the call."""


class Link(CallHandler, Protocol):
    """A caller's connection to one service."""

    async def aclose(self) -> None: ...


def connect(stub: Callable[[grpc.aio.Channel], Any], address: str, token: str) -> Link:
    direct = address.startswith(f"{IN_PROCESS}:")
    return DirectLink(address) if direct else GrpcLink(stub, address, token)


_in_process: dict[str, CallHandler] = {}  # by address


@contextlib.contextmanager
def listen_in_process(handler: CallHandler) -> Iterator[str]:
    """Yields an address at which direct links find the handler."""
    address = f"{IN_PROCESS}:{secrets.token_hex(8)}"
    _in_process[address] = handler
    try:
        yield address
    finally:
        del _in_process[address]


class DirectLink:
    """Hands messages to a service of this process, without serialising them."""

    def __init__(self, address: str) -> None:
        self._address = address

    async def call(self, method: str, request: Any) -> Any:
        return await self._handler().call(method, request)

    async def stream(self, method: str, request: Any) -> AsyncGenerator[Any, None]:
        async with contextlib.aclosing(self._handler().stream(method, request)) as responses:
            async for response in responses:
                yield response

    async def aclose(self) -> None:
        pass

    def _handler(self) -> CallHandler:
        if (handler := _in_process.get(self._address)) is None:
            raise CallFailed(grpc.StatusCode.UNAVAILABLE, "the service has stopped")
        return handler


class GrpcLink:
    def __init__(self, stub: Callable[[grpc.aio.Channel], Any], address: str, token: str) -> None:
        self._channel = open_channel(address)
        self._stub = stub(self._channel)
        self._metadata = token_metadata(token)

    async def call(self, method: str, request: Any) -> Any:
        with _as_call_failed():
            return await getattr(self._stub, method)(request, metadata=self._metadata)

    async def stream(self, method: str, request: Any) -> AsyncGenerator[Any, None]:
        with _as_call_failed():
            call = getattr(self._stub, method)(request, metadata=self._metadata)
            try:
                while response := await call.read():
                    yield response
            finally:
                call.cancel()

    async def aclose(self) -> None:
        await self._channel.close()


@contextlib.contextmanager
def _as_call_failed() -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        raise CallFailed(error.code(), error.details() or "") from None
    except (grpc.aio.UsageError, asyncio.CancelledError):
        # gRPC also raises CancelledError when only the call was cancelled, and not its task.
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise CallFailed(grpc.StatusCode.CANCELLED, "the channel was closed") from None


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
