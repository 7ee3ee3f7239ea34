"""OpenAI's Realtime WebSocket, for transcription: the handshake, and how a connection ends."""

from contextlib import suppress

from fastapi import APIRouter, WebSocket
from grpc import StatusCode
from starlette.websockets import WebSocketDisconnect

from slotstream.errors import SlotstreamError
from slotstream.gateway.auth import bearer_key
from slotstream.gateway.http.access import TheGateway, authenticate
from slotstream.gateway.http.realtime.connection import RealtimeConnection
from slotstream.gateway.http.realtime.session import Session

# A browser can set no headers, so it offers these as subprotocols.
_KEY_PROTOCOL = "openai-insecure-api-key."
_BETA_PROTOCOL = "openai-beta.realtime-v1"
# Clients reconnect after a close, but some give up for good after an `error` event. So an ending
# that another try may mend is only a close, with these codes.
_CLOSE_CODES = {
    StatusCode.DEADLINE_EXCEEDED: 1001,
    StatusCode.UNAVAILABLE: 1012,
    StatusCode.RESOURCE_EXHAUSTED: 1013,
}
_REASON_BYTES = 123  # of a close frame

router = APIRouter()


@router.websocket("/v1/realtime")
async def realtime(socket: WebSocket, gateway: TheGateway, model: str = "") -> None:
    """What is raised before the socket is accepted becomes the handshake's HTTP status."""
    offered: list[str] = socket.scope["subprotocols"]
    keys = (name.removeprefix(_KEY_PROTOCOL) for name in offered if name.startswith(_KEY_PROTOCOL))
    key = bearer_key(socket.headers.get("authorization", "")) or next(keys, None)
    caller = authenticate(socket, gateway, key)
    beta = "realtime=v1" in socket.headers.get("openai-beta", "") or _BETA_PROTOCOL in offered
    session = Session.for_model(model)
    with gateway.open_socket(), suppress(WebSocketDisconnect):
        gateway.check_open()
        await gateway.check(session.config().options)
        await socket.accept("realtime" if "realtime" in offered else None)
        connection = RealtimeConnection(socket, gateway, caller, session, beta=beta)
        try:
            await connection.run()
        except SlotstreamError as error:
            await _close(connection, gateway.note_socket_failure("GET /v1/realtime", caller, error))


async def _close(connection: RealtimeConnection, error: SlotstreamError) -> None:
    if error.code == StatusCode.CANCELLED:
        return
    code = _CLOSE_CODES.get(error.code)
    with suppress(SlotstreamError):  # The client may have stopped reading.
        if code is None:
            await connection.send_error(error)
            code = 1011 if error.code == StatusCode.INTERNAL else 1008
        await connection.close(code, error.message.encode()[:_REASON_BYTES].decode(errors="ignore"))
