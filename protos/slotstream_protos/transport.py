"""Internal: links between the services. They use gRPC and a shared token, or direct calls."""

import asyncio
import contextlib
import functools
import hmac
import itertools
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import grpc

from slotstream_protos.internal import multiplex_pb2_grpc
from slotstream_protos.internal.multiplex_pb2 import (
    CallFrame,
    CallFrames,
    CallStatus,
    ReplyFrame,
    ReplyFrames,
)

# The host of services that open no port. Only their own event loop can call them.
IN_PROCESS = "inproc"

_TOKEN_HEADER = "slotstream-token"
_MULTIPLEXED = {"Lease": "lease", "Decode": "decode"}  # and their fields in a frame
_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    # One message of a shared stream holds any number of calls, which the gateway has each bounded.
    ("grpc.max_receive_message_length", -1),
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


_in_process: dict[tuple[asyncio.AbstractEventLoop, str], CallHandler] = {}  # by address


@contextlib.contextmanager
def listen_in_process(handler: CallHandler, address: str = "") -> Iterator[str]:
    """Yields the address, by default a new one, at which direct links find the handler."""
    key = asyncio.get_running_loop(), address or f"{IN_PROCESS}:{secrets.token_hex(8)}"
    _in_process[key] = handler
    try:
        yield key[1]
    finally:
        del _in_process[key]


def is_in_process(address: str) -> bool:
    """Whether the service at this address runs in the caller's event loop."""
    return (asyncio.get_running_loop(), address) in _in_process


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
        if (handler := _in_process.get((asyncio.get_running_loop(), self._address))) is None:
            raise CallFailed(grpc.StatusCode.UNAVAILABLE, "the service has stopped")
        return handler


class GrpcLink:
    def __init__(self, stub: Callable[[grpc.aio.Channel], Any], address: str, token: str) -> None:
        self._channel = open_channel(address)
        self._stub = stub(self._channel)
        self._metadata = token_metadata(token)
        self._shared: _SharedStream | None = None

    async def call(self, method: str, request: Any) -> Any:
        with _as_call_failed():
            return await getattr(self._stub, method)(request, metadata=self._metadata)

    def stream(self, method: str, request: Any) -> AsyncGenerator[Any, None]:
        if method in _MULTIPLEXED:
            return self._multiplexed(_MULTIPLEXED[method], request)
        return self._own_stream(method, request)

    async def aclose(self) -> None:
        await self._channel.close()
        if self._shared:
            await asyncio.wait([self._shared.receiver])

    async def _multiplexed(self, field: str, request: Any) -> AsyncGenerator[Any, None]:
        if self._shared is None or self._shared.receiver.done():
            with _as_call_failed():
                stub: Any = multiplex_pb2_grpc.MultiplexerStub(self._channel)
                self._shared = _SharedStream(stub.Stream(metadata=self._metadata))
        with self._shared.start(field, request) as replies:
            while not (frame := await replies.get()).HasField("status"):
                yield getattr(frame, field)
        if frame.status.code != "OK":
            raise CallFailed(grpc.StatusCode[frame.status.code], frame.status.details)

    async def _own_stream(self, method: str, request: Any) -> AsyncGenerator[Any, None]:
        with _as_call_failed():
            call = getattr(self._stub, method)(request, metadata=self._metadata)
            try:
                while response := await call.read():
                    yield response
            finally:
                call.cancel()


class _Outbox:
    """Frames that wait for a stream. Each write takes all of them."""

    def __init__(self, batch: Callable[[], Any]) -> None:
        self._new_batch = batch
        self._batch = batch()
        self._filled = asyncio.Event()

    def add(self, **fields: Any) -> None:
        self._batch.frames.add(**fields)
        self._filled.set()

    async def keep_writing(self, write: Callable[[Any], Awaitable[None]]) -> None:
        # The stream's reader finds out why it has ended.
        with contextlib.suppress(grpc.aio.BaseError, asyncio.InvalidStateError):
            while await self._filled.wait():
                self._filled.clear()
                batch, self._batch = self._batch, self._new_batch()
                await write(batch)


class _SharedStream:
    """The caller's end of a Multiplexer's stream. When that breaks, every call in it fails."""

    def __init__(self, stream: grpc.aio.StreamStreamCall[CallFrames, ReplyFrames]) -> None:
        self._stream = stream
        self._outbox = _Outbox(CallFrames)
        self._numbers = itertools.count()
        # By running call. A decoding's tokens bound them, so no slow reader holds up the rest.
        self._replies: dict[int, asyncio.Queue[ReplyFrame]] = {}
        self.receiver = asyncio.create_task(self._receive())

    @contextlib.contextmanager
    def start(self, field: str, request: Any) -> Iterator[asyncio.Queue[ReplyFrame]]:
        """Yields the call's frames, of which a status is the last. Leaving earlier cancels it."""
        call = next(self._numbers)
        replies = self._replies[call] = asyncio.Queue[ReplyFrame]()
        self._outbox.add(call=call, **{field: request})
        try:
            yield replies
        finally:
            if self._replies.pop(call, None):
                self._outbox.add(call=call, cancel=True)

    async def _receive(self) -> None:
        status = CallStatus(code="UNAVAILABLE", details="the service has stopped")
        writer = asyncio.create_task(self._outbox.keep_writing(self._stream.write))
        try:
            with _as_call_failed():
                while isinstance(batch := await self._stream.read(), ReplyFrames):
                    for frame in batch.frames:
                        self._deliver(frame)
        except CallFailed as error:
            status = CallStatus(code=error.code.name, details=error.details)
        finally:
            writer.cancel()
            self._stream.cancel()
            for call in list(self._replies):
                self._deliver(ReplyFrame(call=call, status=status))

    def _deliver(self, frame: ReplyFrame) -> None:
        if replies := self._replies.get(frame.call):
            replies.put_nowait(frame)
            if frame.HasField("status"):
                del self._replies[frame.call]


class Multiplexer:
    """The service's end of such streams: runs each of their calls on `handler`."""

    def __init__(self, handler: CallHandler) -> None:
        self._handler = handler

    def add_to(self, server: grpc.aio.Server) -> None:
        multiplex_pb2_grpc.add_MultiplexerServicer_to_server(self, server)  # type: ignore[arg-type]

    async def Stream(self, batches: AsyncIterator[CallFrames], context: Any) -> None:
        outbox = _Outbox(ReplyFrames)
        calls: dict[int, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            writer = tasks.create_task(outbox.keep_writing(context.write))
            async for batch in batches:
                for frame in batch.frames:
                    if not frame.cancel:
                        task = calls[frame.call] = tasks.create_task(self._answer(frame, outbox))
                        task.add_done_callback(functools.partial(calls.pop, frame.call))
                    elif frame.call in calls:
                        calls[frame.call].cancel()
            for task in (writer, *calls.values()):
                task.cancel()

    async def _answer(self, frame: CallFrame, outbox: _Outbox) -> None:
        field, status = str(frame.WhichOneof("content")), CallStatus(code="OK")
        responses = self._handler.stream(field.capitalize(), getattr(frame, field))
        try:
            async with contextlib.aclosing(responses):
                async for response in responses:
                    outbox.add(call=frame.call, **{field: response})
        except CallFailed as error:
            status = CallStatus(code=error.code.name, details=error.details)
        outbox.add(call=frame.call, status=status)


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
