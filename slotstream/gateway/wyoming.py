"""Home Assistant's Wyoming protocol: one live request for each utterance. It has no keys."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator
from typing import TypeVar, cast

import grpc
from pydantic import BaseModel, Field, ValidationError
from wyoming.asr import Transcript
from wyoming.audio import AudioChunk, AudioChunkConverter
from wyoming.error import Error
from wyoming.event import Event, async_read_event, async_write_event
from wyoming.info import AsrModel, AsrProgram, Attribution, Info
from wyoming.ping import Pong

from slotstream.client.options import live_config, transcribe_options
from slotstream.errors import SlotstreamError, invalid
from slotstream.gateway.auth import Caller
from slotstream.gateway.core import Gateway
from slotstream.gateway.requests.results import collect_transcript
from slotstream.gateway.requests.tasks import cancel
from slotstream.gateway.requests.uploads import MAX_APPEND_BYTES, stalled

# Home Assistant sends every name in the house. A model has room for a few dozen.
_MAX_HOTWORDS = 64
_CLOSING_SECONDS = 2.0

_Data = TypeVar("_Data", bound=BaseModel)


class _Transcribe(BaseModel):
    name: str | None = None
    language: str | None = None
    transcript_names: list[str] | None = None
    transcript_terms: list[str] | None = None


class _ChunkFormat(BaseModel):
    rate: int
    width: int = Field(ge=1, le=4)
    channels: int = Field(ge=1, le=2)


class _BoundedReader:
    """The library would read as many bytes as a header announces."""

    def __init__(self, reader: asyncio.StreamReader) -> None:
        self.readline = reader.readline
        self._reader = reader

    async def readexactly(self, size: int) -> bytes:
        if size > MAX_APPEND_BYTES:
            raise invalid(f"an event is over the limit of {MAX_APPEND_BYTES:,} bytes")
        return await self._reader.readexactly(size)


class WyomingServer:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._connections: set[asyncio.Task[None]] = set()

    async def start(self, listener: socket.socket) -> None:
        self._server = await asyncio.start_server(self._accept, sock=listener)

    async def stop(self) -> None:
        self._server.close()
        await cancel(*self._connections)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = asyncio.create_task(_WyomingConnection(self._gateway, reader, writer).run())
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)
        connection.add_done_callback(lambda _: writer.transport.abort())


class _WyomingConnection:
    def __init__(
        self, gateway: Gateway, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._gateway = gateway
        self._settings = gateway.settings
        self._reader = reader
        self._writer = writer
        self._caller = Caller(address=(writer.get_extra_info("peername") or [""])[0])

    async def run(self) -> None:
        """An error closes the connection: Home Assistant would skip it, and wait for ever."""
        try:
            with self._gateway.open_socket():
                await self._serve()
        except Exception as failure:
            error = self._gateway.note_socket_failure("Wyoming", self._caller, failure)
        with contextlib.suppress(SlotstreamError, OSError):
            async with asyncio.timeout(_CLOSING_SECONDS):
                if error.code != grpc.StatusCode.CANCELLED:
                    await self._write(Error(error.message, error.code.name.lower()).event())
                self._writer.write_eof()
                # Closing with input unread would reset the connection, and lose the error.
                while await self._reader.read(1 << 16):
                    pass

    async def _serve(self) -> None:
        asked = _Transcribe()
        while True:
            event = await self._read(self._settings.idle_timeout)
            if event.type == "transcribe":
                asked = _parse(_Transcribe, event)
            elif event.type in ("audio-start", "audio-chunk"):
                await self._write((await self._transcribe(asked, event)).event())
                asked = _Transcribe()
            elif event.type == "audio-stop":
                await self._write(Transcript("").event())

    async def _transcribe(self, asked: _Transcribe, first: Event) -> Transcript:
        rate = _parse(_ChunkFormat, first).rate
        options = {"model": asked.name, "language": asked.language}
        # The client ends the turn, and reads nothing until then.
        mode = {"manual_turns": True, "interim_results": False}
        async with self._gateway.reserve("live", self._caller):
            hotwords = await self._fitting_hotwords(asked)
            config = live_config(rate, "pcm_s16le", {**options, **mode, "hotwords": hotwords})
        chunks = self._samples(first, rate)
        events = self._gateway.transcribe_live(self._caller, config.options, config.live, chunks)
        transcript = await collect_transcript(events)
        return Transcript(transcript.text, language=transcript.language or None)

    async def _fitting_hotwords(self, asked: _Transcribe) -> list[str]:
        """They are hints, in order of rank, so those that the model cannot take are left out."""
        words = [*(asked.transcript_names or ()), *(asked.transcript_terms or ())][:_MAX_HOTWORDS]
        while words:
            with contextlib.suppress(SlotstreamError):
                options = transcribe_options({"model": asked.name, "hotwords": words})
                await self._gateway.check(options)
                break
            del words[len(words) * 3 // 4 :]
        return words

    async def _samples(self, event: Event, rate: int) -> AsyncIterator[bytes]:
        converter = AudioChunkConverter(width=2, channels=1)
        while event.type != "audio-stop":
            if event.type == "audio-chunk":
                format, audio = _parse(_ChunkFormat, event), event.payload or b""
                if format.rate != rate or len(audio) % (format.width * format.channels):
                    raise invalid(f"each audio-chunk must hold whole samples at {rate} Hz")
                yield converter.convert(AudioChunk(**format.model_dump(), audio=audio)).audio
            event = await self._read(self._settings.upload_timeout)

    async def _read(self, seconds: float) -> Event:
        """Returns the next event, but answers `describe` and `ping` itself."""
        while True:
            try:
                async with asyncio.timeout(seconds):
                    bounded = cast(asyncio.StreamReader, _BoundedReader(self._reader))
                    event = await async_read_event(bounded)
            except TimeoutError:
                raise stalled(seconds) from None
            except (OSError, EOFError):
                raise _gone() from None
            except (AttributeError, KeyError, TypeError, RecursionError):  # JSON of another shape
                event = None
            if event is None or not isinstance(event.data, dict):
                raise _gone() if self._reader.at_eof() else invalid("that is not a Wyoming event")
            if event.type == "describe":
                await self._write(_describe(self._gateway).event())
            elif event.type == "ping":
                await self._write(Pong(event.data.get("text")).event())
            else:
                return event
            await asyncio.sleep(0)  # Events that are already here would never let others run.

    async def _write(self, event: Event) -> None:
        try:
            async with asyncio.timeout(self._settings.reader_timeout):
                await async_write_event(event, self._writer)
        except OSError:
            raise _gone() from None


def _parse(kind: type[_Data], event: Event) -> _Data:
    try:
        return kind.model_validate(event.data)
    except ValidationError as error:
        first = error.errors()[0]
        raise invalid(f"{event.type}: {first['loc'][0]}: {first['msg'].lower()}") from None


def _gone() -> SlotstreamError:
    return SlotstreamError(grpc.StatusCode.CANCELLED, "the client closed the connection")


def _describe(gateway: Gateway) -> Info:
    credit = Attribution("Slotstream", url="")
    models = [
        AsrModel(model.name, credit, True, model.name, None, languages=list(model.languages))
        for model in gateway.list_models().models
        if model.kind == "speech"
    ]
    return Info(asr=[AsrProgram("slotstream", credit, True, "Slotstream", None, models)])
