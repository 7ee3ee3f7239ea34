"""The calls that clients make, and the connection that carries them to a server over gRPC."""

import abc
import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import grpc
from google.protobuf.message import Message

from slotstream.client import uploads
from slotstream.client.messages import read_event
from slotstream.client.options import caption_options, live_config, transcribe_options
from slotstream.client.results import Event
from slotstream.errors import SlotstreamError, invalid
from slotstream_protos.v1.admin_pb2_grpc import AdminStub
from slotstream_protos.v1.models_pb2_grpc import ModelsStub
from slotstream_protos.v1.speech_pb2_grpc import SpeechStub
from slotstream_protos.v1.vision_pb2_grpc import VisionStub

Tls = bool | str | os.PathLike[str]

_DEFAULT_PORT = 50051
DEFAULT_ADDRESS = f"127.0.0.1:{_DEFAULT_PORT}"

# A call fails once its server has been silent for this long, and then for as long after a ping.
_KEEPALIVE_MS = 30_000
_BARE_HOST = re.compile(r"[\w.-]+|\[.*\]")
_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?")
# gRPC gives UNAVAILABLE for these as it does for a server's own refusal.
_NO_CONNECTION = re.compile(r"failed to connect to all addresses|errors resolving|DNS resolution")
# By what gRPC says of the connection.
_HINTS = {
    "Connection refused": "is `slotstream serve` running there?",
    "parsing HTTP/2": "this seems to be its HTTP port, and not its gRPC port",
    "Socket closed": "does it expect TLS?",
}


class Unreachable(SlotstreamError):
    """Nothing answered, as opposed to a server that said it was unavailable."""


class Call(Protocol):
    """One running request. Its messages are read by a thread of its own."""

    def next_event(self) -> Event | None:
        """Waits for an event. None at the end of a call that succeeded."""

    def cancel(self) -> None:
        """Safe from any thread, and after the end."""


class Connection(abc.ABC):
    """Makes the calls of `slotstream.v1`, by their names. A failure is a `SlotstreamError`."""

    _timeout: float | None

    @abc.abstractmethod
    def close(self) -> None:
        """Cancels the calls that are still running."""

    @abc.abstractmethod
    def ask(self, method: str, request: Message) -> Any:
        """Returns the response of a Models or Admin call."""

    @abc.abstractmethod
    def _stream(self, method: str, messages: Iterator[Any], timeout: float | None) -> Call: ...

    def transcribe(
        self, audio: uploads.Audio, sample_rate: int | None, options: Mapping[str, Any]
    ) -> Call:
        messages = uploads.audio_file(audio, sample_rate, transcribe_options(options))
        return self._start("StreamingTranscribe", messages, options)

    def transcribe_live(
        self,
        chunks: Iterable[uploads.LiveInput],
        sample_rate: int,
        encoding: str,
        options: Mapping[str, Any],
    ) -> Call:
        messages = uploads.live_audio(chunks, encoding, live_config(sample_rate, encoding, options))
        return self._start("StreamingTranscribe", messages, options)

    def caption(self, image: uploads.Picture, options: Mapping[str, Any]) -> Call:
        messages = uploads.image_file(image, caption_options(options))
        return self._start("StreamingCaption", messages, options)

    def _start(self, method: str, messages: Iterator[Any], options: Mapping[str, Any]) -> Call:
        timeout = self._timeout if options.get("timeout") is None else options["timeout"]
        return self._stream(method, messages, timeout)


class GrpcConnection(Connection):
    def __init__(self, address: str, api_key: str | None, tls: Tls, timeout: float | None) -> None:
        key = (api_key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise invalid("an API key holds only printable ASCII characters")
        if address.startswith(("http://", "https://")):
            raise invalid(f"give the server's gRPC address as HOST:PORT, not as the URL {address}")
        if _BARE_HOST.fullmatch(address):
            address += f":{_DEFAULT_PORT}"
        self._address = address
        self._metadata = (("authorization", f"Bearer {key}"),) if key else ()
        self._timeout = timeout
        self._channel = _open_channel(address, tls)
        stubs = (stub(self._channel) for stub in (SpeechStub, VisionStub, ModelsStub, AdminStub))
        self._methods = {name: method for stub in stubs for name, method in vars(stub).items()}

    def close(self) -> None:
        self._channel.close()

    def ask(self, method: str, request: Message) -> Any:
        try:
            return self._methods[method](request, metadata=self._metadata, timeout=self._timeout)
        except grpc.RpcError as error:
            raise _translate(error, self._address) from None

    def _stream(self, method: str, messages: Iterator[Any], timeout: float | None) -> Call:
        arguments = {"metadata": self._metadata, "timeout": timeout}
        return GrpcCall(self._methods[method], messages, self._address, **arguments)


class GrpcCall:
    def __init__(
        self, method: Any, messages: Iterator[Message], address: str, **arguments: Any
    ) -> None:
        self._address = address
        self._failure: BaseException | None = None
        self._made = threading.Event()
        self._responses = method(self._guarded(messages), **arguments)
        self._made.set()

    def next_event(self) -> Event | None:
        try:
            return next(filter(None, map(read_event, self._responses)), None)
        except grpc.RpcError as error:
            raise self._failure or _translate(error, self._address) from None

    def cancel(self) -> None:
        self._responses.cancel()

    def _guarded(self, messages: Iterator[Message]) -> Iterator[Message]:
        try:
            yield from messages
        except GeneratorExit:
            raise
        except BaseException as failure:
            # Cancel before returning: the end of the messages would pass for a whole upload.
            self._failure = failure
            self._made.wait()
            self.cancel()


def _open_channel(address: str, tls: Tls) -> grpc.Channel:
    options = [
        # A server that comes back is noticed in a second, not in two minutes.
        ("grpc.initial_reconnect_backoff_ms", 200),
        ("grpc.max_reconnect_backoff_ms", 1000),
        ("grpc.keepalive_time_ms", _KEEPALIVE_MS),
        ("grpc.keepalive_timeout_ms", _KEEPALIVE_MS),
        ("grpc.http2.ping_timeout_ms", _KEEPALIVE_MS),
        ("grpc.http2.max_pings_without_data", 0),
        # A connection of its own, so that a program's clients spread over a server's gateways.
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_http_proxy", int(not _LOOPBACK.fullmatch(address))),
    ]
    if tls is False:
        return grpc.insecure_channel(address, options)
    roots = None if tls is True else Path(tls).read_bytes()
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(roots), options)


def _translate(error: grpc.RpcError, address: str) -> SlotstreamError:
    code, details = error.code(), error.details() or error.code().name
    if code is grpc.StatusCode.UNAVAILABLE and _NO_CONNECTION.search(details):
        cause = re.sub(r"^.*last error: \w+: \S+ ", "", details)
        hints = "".join(f"; {hint}" for sign, hint in _HINTS.items() if sign in cause)
        return Unreachable(code, f"cannot reach a server at {address}: {cause}{hints}")
    return SlotstreamError(code, details)
