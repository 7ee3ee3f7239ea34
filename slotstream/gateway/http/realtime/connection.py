"""One Realtime socket: a series of live requests, fed by the client's events.

A request is open only while audio arrives, so an idle socket holds no place in the queue. The
socket is read only when the transcriber asks for input, so a fast sender waits.
"""

import asyncio
import base64
import json
from collections.abc import AsyncIterator
from contextlib import aclosing

from fastapi import WebSocket
from grpc import StatusCode
from starlette.websockets import WebSocketDisconnect

from slotstream.errors import SlotstreamError, invalid
from slotstream.gateway.auth import Caller
from slotstream.gateway.core import Gateway
from slotstream.gateway.http import errors
from slotstream.gateway.http.errors import BadField
from slotstream.gateway.http.realtime.items import Conversation, Items, new_id
from slotstream.gateway.http.realtime.session import AudioFormat, Session
from slotstream.gateway.http.replies import Json
from slotstream.gateway.requests.uploads import MAX_APPEND_BYTES
from slotstream.gateway.speech.listener import LiveInput
from slotstream_protos.v1.speech_pb2 import Clear, Commit


class _RecentAudio:
    """The end of a request's audio. A word may have begun there that the VAD has yet to confirm."""

    def __init__(self, format: AudioFormat) -> None:
        self.format = format
        self._last = b""
        self._count = 0

    def add(self, audio: bytes) -> None:
        self._last = (self._last + audio)[-self.format.bytes_per_second :]
        self._count += len(audio)

    def after(self, seconds: float) -> bytes:
        """Returns at most half a second. It starts on a sample, and may end within one."""
        rate, samples = self.format.sample_rate, self._count // self.format.width
        first = min(max(round(seconds * rate), samples - rate // 2), samples)
        return self._last[len(self._last) - self._count + first * self.format.width :]


class RealtimeConnection:
    def __init__(
        self, socket: WebSocket, gateway: Gateway, caller: Caller, session: Session, *, beta: bool
    ) -> None:
        self._socket = socket
        self._gateway = gateway
        self._settings = gateway.settings
        self._caller = caller
        self._session = session
        self._id = new_id("sess")
        self._conversation = Conversation(beta=beta)
        self._held: LiveInput | None = None  # read, and meant for the next request
        self._left_over = AudioFormat(), b""  # of the last request, and in none of its turns
        self._quiet_seconds = min(self._settings.upload_timeout / 2, self._settings.idle_timeout)

    async def run(self) -> None:
        """Ends only with an error, which is CANCELLED if the client left."""
        await self._send_session("created")
        seconds, waited = self._settings.idle_timeout, 0.0
        while await self._read_input(seconds - waited):
            await self._run_request()
            waited = self._quiet_seconds
        message = f"no audio came for {seconds:g} s (idle_timeout)"
        raise SlotstreamError(StatusCode.DEADLINE_EXCEEDED, message)

    async def send_error(self, error: Exception, event_id: object = None) -> None:
        body = errors.describe(error)[1]["error"]
        body["event_id"] = event_id[:512] if isinstance(event_id, str) else None
        await self._send({"type": "error", "error": body})

    async def close(self, code: int, reason: str) -> None:
        await self._deliver({"type": "websocket.close", "code": code, "reason": reason})

    async def _run_request(self) -> None:
        session = self._session
        config = session.config()
        async with self._gateway.reserve("live", self._caller):
            tokenizer = self._gateway.tokenizer(config.options.model)
        format, left_over = self._left_over
        left_over = left_over if format == session.format else b""
        self._conversation.seconds -= len(left_over) / format.bytes_per_second
        items, recent = Items(self._conversation, session, tokenizer), _RecentAudio(session.format)
        inputs = self._counted(left_over, self._inputs(session, items), recent)
        events = self._gateway.transcribe_live(self._caller, config.options, config.live, inputs)
        async with aclosing(events):
            while True:
                try:
                    event = await anext(events)
                except SlotstreamError as error:
                    for failure in items.fail(error) if error.code != StatusCode.CANCELLED else ():
                        await self._send(failure)
                    raise
                if event.HasField("done"):
                    self._left_over = recent.format, recent.after(items.turns_end)
                    return
                for translated in list(items.translate(event)):
                    await self._send(translated)

    async def _inputs(self, session: Session, items: Items) -> AsyncIterator[LiveInput]:
        """Ends when the audio has stopped, or when new settings are due: between two turns."""
        while await self._read_input(self._quiet_seconds):
            if self._session.format != session.format:
                return
            if not (items.in_turn or self._session.acts_like(session)):
                return
            item, self._held = self._held, None
            assert item is not None
            yield item

    async def _counted(
        self, first: bytes, inputs: AsyncIterator[LiveInput], recent: _RecentAudio
    ) -> AsyncIterator[LiveInput]:
        item: LiveInput | None = first
        while item is not None:
            if isinstance(item, bytes):
                self._conversation.seconds += len(item) / recent.format.bytes_per_second
                recent.add(item)
            yield item
            item = await anext(inputs, None)

    async def _read_input(self, seconds: float) -> bool:
        """Answers the client's events until one is audio, a commit or a clear, and holds that."""
        deadline = asyncio.get_running_loop().time() + seconds
        while self._held is None:
            try:
                async with asyncio.timeout_at(deadline):
                    message = await self._socket.receive()
            except TimeoutError:
                return False
            if message["type"] == "websocket.disconnect":
                raise SlotstreamError(StatusCode.CANCELLED, "the client closed the socket")
            event: Json = {}
            try:
                event = _parse(message.get("text") or message.get("bytes") or "")
                self._held = await self._interpret(event)
            except (BadField, SlotstreamError) as error:
                await self.send_error(error, event.get("event_id"))
            await asyncio.sleep(0)  # Messages that are already here would never let others run.
        return True

    async def _interpret(self, event: Json) -> LiveInput | None:
        match kind := event.get("type"):
            case "input_audio_buffer.append":
                return _decode_audio(event.get("audio")) or None
            case "input_audio_buffer.commit":
                return Commit()
            case "input_audio_buffer.clear":
                return Clear()
            case "session.update" | "transcription_session.update":
                session = self._session.updated(event.get("session"))
                await self._gateway.check(session.config().options)
                self._session = session
                await self._send_session("updated")
                return None
        raise BadField("type", f"{str(kind)[:60]!r} is not an event of a transcription session")

    async def _send_session(self, verb: str) -> None:
        beta = self._conversation.beta
        kind = "transcription_session" if beta else "session"
        session = {"id": self._id, **self._session.describe(beta=beta)}
        await self._send({"type": f"{kind}.{verb}", "session": session})

    async def _send(self, event: Json) -> None:
        text = json.dumps({"event_id": new_id("event"), **event})
        await self._deliver({"type": "websocket.send", "text": text})

    async def _deliver(self, message: Json) -> None:
        seconds = self._settings.reader_timeout
        try:
            async with asyncio.timeout(seconds):
                await self._socket.send(message)
        except TimeoutError:
            cause = f"the client read nothing for {seconds:g} s"
            raise SlotstreamError(StatusCode.CANCELLED, cause) from None
        except (WebSocketDisconnect, RuntimeError):  # the second, for each send after the first
            raise SlotstreamError(StatusCode.CANCELLED, "the client closed the socket") from None


def _parse(message: str | bytes) -> Json:
    try:
        event = json.loads(message)
    except (ValueError, RecursionError):
        event = None
    if not isinstance(event, dict):
        raise invalid("a message must be one JSON object; audio goes in it as base64")
    return event


def _decode_audio(text: object) -> bytes:
    try:
        audio = base64.b64decode(text, validate=True) if isinstance(text, str) else None
    except ValueError:
        audio = None
    if audio is None:
        raise BadField("audio", "must be a string of base64")
    if len(audio) > MAX_APPEND_BYTES:
        raise BadField("audio", f"is over the limit of {MAX_APPEND_BYTES:,} bytes for one event")
    return audio
