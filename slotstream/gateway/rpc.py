"""The gRPC front end: the public services, and the internal one that other gateways call."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import Any
from urllib.parse import unquote

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from model_runtime.priority import Ticket
from slotstream.errors import SlotstreamError, invalid
from slotstream.gateway.admin.service import Admin, OwnRequests
from slotstream.gateway.auth import Caller, bearer_key
from slotstream.gateway.core import Gateway
from slotstream.gateway.requests import uploads
from slotstream.gateway.requests.request import Kind
from slotstream.gateway.requests.results import collect_caption, collect_transcript
from slotstream_protos.v1 import admin_pb2, admin_pb2_grpc, models_pb2, speech_pb2, vision_pb2
from slotstream_protos.v1.events_pb2 import Event

SERVICES = [
    service
    for module in (speech_pb2, vision_pb2, models_pb2, admin_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
]

_Context = grpc.aio.ServicerContext[bytes, Message]
_ROOM_SECONDS = 2.0


class _ServerCall:
    """One call of a public method."""

    def __init__(self, gateway: Gateway, method: MethodDescriptor, context: _Context) -> None:
        self.gateway = gateway
        self._message_class = GetMessageClass(method.input_type)
        self._context = context
        self._kind: Kind = "caption" if method.containing_service.name == "Vision" else "transcribe"
        self._admin = method.containing_service.name == "Admin"
        self._metadata = context.invocation_metadata()
        seconds = context.time_remaining()
        address = unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")
        trace = str(dict(self._metadata or ()).get("x-request-id", ""))
        deadline = None if seconds is None else time.monotonic() + seconds
        self.caller = Caller(deadline=deadline).reached_from(address, trace)

    def authenticate(self) -> None:
        identity = self.gateway.authenticate(_key(self._metadata), self._admin).identity
        self.caller = dataclasses.replace(self.caller, identity=identity)

    async def first(self) -> Any:
        timeout = self.gateway.settings.upload_timeout
        try:
            async with asyncio.timeout(timeout):
                message = await self._read()
        except TimeoutError:
            raise uploads.stalled(timeout) from None
        if message is None:
            raise invalid("the call carried no message")
        return message

    async def config(self) -> Any:
        async with self.gateway.reserve(self._kind, self.caller):
            message = await self.first()
        if not message.HasField("config"):
            raise invalid("the first message must be a config")
        return message.config

    async def inputs(self, *, live: bool = False) -> AsyncIterator[Any]:
        """The chunks that follow the config, and with `live` its commits and clears."""
        while (message := await self._read()) is not None:
            kind = message.WhichOneof("message") or "chunk"
            if kind == "config":
                raise invalid("only the first message may be a config")
            if kind != "chunk" and not live:
                raise invalid(f"{kind} is for live audio, and this is a file")
            yield getattr(message, kind)

    async def whole(self, field: str) -> tuple[Any, AsyncIterator[bytes], int]:
        """The options, media and size of a one-message call, which is not kept while it queues."""
        memory, ticket = self.gateway.budgets.memory.brief, Ticket(client=self.caller.client)
        async with self.gateway.reserve(self._kind, self.caller):
            with contextlib.ExitStack() as held:
                # Its size is known only once all of it is here. A slow sender is not waited for.
                await memory.take(min(uploads.MAX_MESSAGE_BYTES, memory.total // 4), ticket, held)
                held.callback(
                    asyncio.get_running_loop().call_later(_ROOM_SECONDS, held.close).cancel
                )
                message = await self.first()
        options = type(message.options)()
        options.CopyFrom(message.options)
        media = getattr(message, field)
        return options, _one_chunk(media), len(media)

    async def send(self, events: AsyncGenerator[Event, None]) -> None:
        async with contextlib.aclosing(events):
            async for event in events:
                try:
                    await self._context.write(event)
                except grpc.aio.BaseError:
                    return  # The client is gone.

    async def _read(self) -> Any:
        data = await self._context.read()
        try:
            return self._message_class.FromString(data) if isinstance(data, bytes) else None
        except DecodeError:
            raise invalid(f"the message is not a {self._message_class.__name__}") from None


# A method with one answer returns it; one with many sends them.
_Method = Callable[[_ServerCall], Awaitable[Message | None]]


async def _one_chunk(media: bytes) -> AsyncIterator[bytes]:
    yield media


async def _transcribe(call: _ServerCall) -> Message:
    events = call.gateway.transcribe(call.caller, *await call.whole("audio"))
    return await collect_transcript(events)


async def _transcribe_stream(call: _ServerCall) -> None:
    await call.send(call.gateway.transcribe(call.caller, *await call.whole("audio")))


async def _streaming_transcribe(call: _ServerCall) -> None:
    config, gateway = await call.config(), call.gateway
    if config.HasField("live"):
        inputs = call.inputs(live=True)
        events = gateway.transcribe_live(call.caller, config.options, config.live, inputs)
    elif config.HasField("file"):
        size = config.file.size_bytes if config.file.HasField("size_bytes") else None
        events = gateway.transcribe(call.caller, config.options, call.inputs(), size)
    else:
        raise invalid("the config must say what the chunks are: set either file or live")
    await call.send(events)


async def _caption(call: _ServerCall) -> Message:
    return await collect_caption(call.gateway.caption(call.caller, *await call.whole("image")))


async def _caption_stream(call: _ServerCall) -> None:
    await call.send(call.gateway.caption(call.caller, *await call.whole("image")))


async def _streaming_caption(call: _ServerCall) -> None:
    config = await call.config()
    size = config.size_bytes if config.HasField("size_bytes") else None
    await call.send(call.gateway.caption(call.caller, config.options, call.inputs(), size))


async def _list_models(call: _ServerCall) -> Message:
    return call.gateway.list_models((await call.first()).include_unloaded)


def _admin(method: Callable[[Admin, Any], Awaitable[Message]]) -> _Method:
    async def serve(call: _ServerCall) -> Message:
        return await method(call.gateway.admin, await call.first())

    return serve


_METHODS: dict[str, _Method] = {
    "Transcribe": _transcribe,
    "TranscribeStream": _transcribe_stream,
    "StreamingTranscribe": _streaming_transcribe,
    "Caption": _caption,
    "CaptionStream": _caption_stream,
    "StreamingCaption": _streaming_caption,
    "ListModels": _list_models,
    "ListSlots": _admin(Admin.list_slots),
    "ListRequests": _admin(Admin.list_requests),
    "EvictSlots": _admin(Admin.evict),
    "GetStats": _admin(Admin.stats),
    "LoadModel": _admin(Admin.load_model),
    "UnloadModel": _admin(Admin.unload_model),
}


def add_public_services(server: grpc.aio.Server, gateway: Gateway) -> None:
    for service in SERVICES:
        handlers = {method.name: _handler(gateway, method) for method in service.methods}
        generic = grpc.method_handlers_generic_handler(service.full_name, handlers)
        server.add_generic_rpc_handlers([generic])


def _handler(gateway: Gateway, method: MethodDescriptor) -> "grpc.RpcMethodHandler[Any, Any]":
    """Serves the method as if its input were a stream, which on the wire is the same.

    gRPC would otherwise receive a whole file before we could look at the key or the queue.
    """
    serve = _METHODS[method.name]

    async def handle(_: object, context: _Context) -> Message | None:
        call = _ServerCall(gateway, method, context)
        try:
            call.authenticate()
            return await serve(call)
        except Exception as error:
            status = gateway.note_failure(method.name, call.caller, error)
            await context.abort(status.code, status.message)

    make: Callable[..., grpc.RpcMethodHandler[Any, Any]] = grpc.stream_unary_rpc_method_handler
    if method.server_streaming:
        make = grpc.stream_stream_rpc_method_handler
    return make(handle, response_serializer=lambda message: message.SerializeToString())


def _key(metadata: Any) -> str | None:
    return bearer_key(dict(metadata or ()).get("authorization", ""))


class ReflectionGuard(grpc.aio.ServerInterceptor):
    """Reflection needs a key too. Only health checks, which probes make, do not."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        if details.method.startswith("/grpc.reflection."):
            try:
                self._gateway.authenticate(_key(details.invocation_metadata))
            except SlotstreamError as error:
                status = error

                async def refuse(_: object, context: _Context) -> None:
                    await context.abort(status.code, status.message)

                return grpc.stream_stream_rpc_method_handler(refuse)
        return await continuation(details)


class _PeerService:
    def __init__(self, own: OwnRequests) -> None:
        self._own = own

    async def ListRequests(self, query: Any, context: Any) -> Message:
        return self._own.list_requests()

    async def EvictSlots(self, query: admin_pb2.EvictSlotsRequest, context: Any) -> Message:
        return await self._own.evict(query)

    async def GetStats(self, query: Any, context: Any) -> Message:
        return self._own.stats()

    async def ListSlots(self, query: Any, context: Any) -> None:
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "no gateway asks this of another")

    LoadModel = UnloadModel = ListSlots


def add_peer_service(server: grpc.aio.Server, own: OwnRequests) -> None:
    admin_pb2_grpc.add_AdminServicer_to_server(_PeerService(own), server)  # type: ignore[arg-type]
