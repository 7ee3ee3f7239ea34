"""The page at /, and the routes under /page that only it uses."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import asdict
from pathlib import Path

import grpc
from fastapi import APIRouter, Depends, HTTPException, Request, Response, WebSocket
from fastapi.responses import FileResponse
from pydantic import BaseModel, ValidationError
from starlette.websockets import WebSocketDisconnect

from slotstream.client.messages import read
from slotstream.client.options import (
    TranscribeOptions,
    evict_request,
    live_config,
    transcribe_options,
)
from slotstream.client.reports import Eviction, ReplicaStats, RunningRequest, Slot
from slotstream.errors import SlotstreamError, invalid
from slotstream.gateway.core import Gateway
from slotstream.gateway.http import errors, forms, replies
from slotstream.gateway.http.access import (
    TheCaller,
    TheGateway,
    anonymous,
    authenticate,
    require_admin,
)
from slotstream_protos.v1 import admin_pb2
from slotstream_protos.v1.events_pb2 import Event

_FILES = {path.name: path for path in (Path(__file__).parent / "static").iterdir()}
_POLICY = (
    "default-src 'self'; img-src 'self' blob:; media-src blob:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'"
)
_HELLO_SECONDS = 10

router = APIRouter()


@router.get("/")
async def index() -> Response:
    return await static("index.html")


@router.get("/static/{name}")
async def static(name: str) -> Response:
    if name not in _FILES:
        raise HTTPException(404)
    headers = {"Content-Security-Policy": _POLICY, "Cache-Control": "no-cache"}
    return FileResponse(_FILES[name], headers=headers)


@router.get("/page/status")
async def status(gateway: TheGateway, _: TheCaller) -> replies.Json:
    """What /readyz and /v1/models do not say."""
    names = [model.name for model in gateway.list_models().models]
    return {
        "draining": gateway.draining,
        "unready": [name for name in names if not gateway.serves_model(name)],
        "default_languages": gateway.default_languages(),
    }


@router.post("/page/transcribe")
async def transcribe(
    request: Request, gateway: TheGateway, caller: TheCaller, cleanup: forms.Cleanup
) -> Response:
    """Unlike OpenAI's stream, this one has the provisional text and the recording's length."""
    form = await forms.receive(request, gateway, caller, cleanup)
    options = transcribe_options(form.take_options(TranscribeOptions))
    events = gateway.transcribe(caller, options, form.chunks(), form.size)
    request_id = ""

    def with_length(event: Event) -> replies.Json:
        nonlocal request_id
        request_id = request_id or event.started.request_id
        return replies.event_json(event) | {"stated_seconds": gateway.stated_seconds(request_id)}

    return await replies.stream(events, with_length, cleanup, form.warnings())


@router.get("/page/cache", dependencies=[Depends(require_admin)])
async def cache(gateway: TheGateway) -> replies.Json:
    stats, slots, requests = await asyncio.gather(
        gateway.admin.stats(admin_pb2.GetStatsRequest()),
        gateway.admin.list_slots(admin_pb2.ListSlotsRequest(include_cached=True)),
        gateway.admin.list_requests(admin_pb2.ListRequestsRequest()),
    )
    return {
        "replicas": [asdict(read(ReplicaStats, replica)) for replica in stats.replicas],
        "slots": [asdict(read(Slot, slot)) for slot in slots.slots],
        "requests": [asdict(read(RunningRequest, request)) for request in requests.requests],
    }


@router.post("/page/evict", dependencies=[Depends(require_admin)])
async def evict(gateway: TheGateway, request_id: str = "") -> replies.Json:
    """Evicts one request or, without one, the cached slots."""
    request = evict_request({"request_id": request_id, "idle": not request_id})
    return asdict(read(Eviction, await gateway.admin.evict(request)))


class _Hello(BaseModel):
    """The first message of a live call. A browser can set no headers on a WebSocket."""

    key: str = ""
    sample_rate: int
    options: dict[str, str] = {}


@router.websocket("/page/live")
async def live(socket: WebSocket, gateway: TheGateway) -> None:
    """A hello, binary messages of float32 samples, then a text message; events as JSON out."""
    with suppress(WebSocketDisconnect):
        await socket.accept()  # First, because a page cannot read why a handshake failed.
        try:
            with gateway.open_socket():
                await _transcribe_live(socket, gateway)
        except (SlotstreamError, HTTPException) as error:
            caller = anonymous(socket)
            gateway.note_socket_failure("GET /page/live", caller, errors.as_status(error))
            await socket.send_json({"type": "error", **errors.describe(error)[1]})
        await socket.close()


async def _transcribe_live(socket: WebSocket, gateway: Gateway) -> None:
    try:
        async with asyncio.timeout(_HELLO_SECONDS):
            hello = _Hello.model_validate_json((await socket.receive()).get("text") or "")
    except (TimeoutError, ValidationError):
        raise invalid("a live call begins with its sample rate and options, as JSON") from None
    caller = authenticate(socket, gateway, hello.key)
    names = ("model", "language", "task", "target_language", "prompt")
    async with gateway.reserve("live", caller):
        options = {name: hello.options.get(name) for name in names}
        config = live_config(hello.sample_rate, "pcm_f32le", options)
    events = gateway.transcribe_live(caller, config.options, config.live, _samples(socket))
    async with aclosing(events):
        async for event in events:
            await socket.send_json(replies.event_json(event))


async def _samples(socket: WebSocket) -> AsyncIterator[bytes]:
    while (message := await socket.receive()).get("bytes") is not None:
        yield message["bytes"]
    if message["type"] == "websocket.disconnect":
        raise SlotstreamError(grpc.StatusCode.CANCELLED, "the page was closed")
