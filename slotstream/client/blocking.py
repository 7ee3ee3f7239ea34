"""The client for ordinary code."""

import warnings
from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Any, Self, Unpack

from google.protobuf.message import Message

from slotstream.client.connection import DEFAULT_ADDRESS, Call, Connection, GrpcConnection, Tls
from slotstream.client.messages import read
from slotstream.client.options import (
    CaptionOptions,
    Encoding,
    EvictOptions,
    LiveOptions,
    TranscribeOptions,
    evict_request,
)
from slotstream.client.reports import Eviction, Model, RunningRequest, Slot, Stats
from slotstream.client.results import Caption, Collector, Event, Transcript
from slotstream.client.uploads import Audio, LiveInput, Picture
from slotstream_protos.v1 import admin_pb2, models_pb2

Events = Generator[Event, None, None]


class Client:
    """A connection to a Slotstream server. Threads may share one.

    `tls` is True to trust public authorities, or the path of a PEM file of those to trust.
    `timeout` is the seconds that each call may take; by default there is no limit.

    Media is a path, bytes or a binary file object, of any size. Audio may also be a NumPy array
    or a tensor, and an image a PIL image. A call that fails raises `SlotstreamError`; an error
    in reading the media cancels the call and is raised as it is.
    A stream starts when it is first read, and leaving it early cancels its request.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        tls: Tls = False,
        timeout: float | None = None,
    ) -> None:
        self._connection: Connection = GrpcConnection(address, api_key, tls, timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels the calls that are still running."""
        self._connection.close()

    def transcribe(
        self, audio: Audio, *, sample_rate: int | None = None, **options: Unpack[TranscribeOptions]
    ) -> Transcript:
        """Transcribes an audio or video file, or an array of samples at `sample_rate`."""
        return _collect(
            self.transcribe_stream(audio, sample_rate=sample_rate, **options)
        ).transcript()

    def transcribe_stream(
        self, audio: Audio, *, sample_rate: int | None = None, **options: Unpack[TranscribeOptions]
    ) -> Events:
        """Yields a file's text as it is made."""
        yield from _events(self._connection.transcribe(audio, sample_rate, options))

    def transcribe_live(
        self,
        chunks: Iterable[LiveInput],
        sample_rate: int = 16000,
        encoding: Encoding = "pcm_s16le",
        **options: Unpack[LiveOptions],
    ) -> Events:
        """Yields text while mono samples, WebM or Ogg arrive. Another thread reads `chunks`."""
        yield from _events(self._connection.transcribe_live(chunks, sample_rate, encoding, options))

    def caption(self, image: Picture, **options: Unpack[CaptionOptions]) -> Caption:
        """Captions an image, once for each prompt."""
        return _collect(self.caption_stream(image, **options)).caption()

    def caption_stream(self, image: Picture, **options: Unpack[CaptionOptions]) -> Events:
        """Yields an image's captions as they are made."""
        yield from _events(self._connection.caption(image, options))

    def list_models(self, *, include_unloaded: bool = False) -> list[Model]:
        """The served models, with their abilities and limits."""
        request = models_pb2.ListModelsRequest(include_unloaded=include_unloaded)
        response = self._connection.ask("ListModels", request)
        return [read(Model, model) for model in response.models]

    def load_model(self, name: str) -> Model:
        """Serves a model that the server's settings list. Returns once it is warm."""
        return read(
            Model, self._connection.ask("LoadModel", admin_pb2.LoadModelRequest(model=name))
        )

    def unload_model(self, name: str) -> Model:
        """Stops serving a model. Returns once its requests have ended, and its memory is free."""
        request = admin_pb2.UnloadModelRequest(model=name)
        return read(Model, self._connection.ask("UnloadModel", request))

    def list_slots(self, *, model: str | None = None, include_cached: bool = False) -> list[Slot]:
        """The leased slots: none when the server is idle."""
        request = admin_pb2.ListSlotsRequest(model=model or "", include_cached=include_cached)
        response = self._ask_admin("ListSlots", request)
        return [read(Slot, slot) for slot in response.slots]

    def list_requests(self, *, model: str | None = None) -> list[RunningRequest]:
        """The running requests, with those that hold no slot."""
        request = admin_pb2.ListRequestsRequest(model=model or "")
        response = self._ask_admin("ListRequests", request)
        return [read(RunningRequest, running) for running in response.requests]

    def evict(self, **selectors: Unpack[EvictOptions]) -> Eviction:
        """Ends the requests that match every selector with ABORTED, and frees their slots."""
        request = evict_request(selectors)
        return read(Eviction, self._ask_admin("EvictSlots", request))

    def stats(self) -> Stats:
        """The counters of every replica and gateway."""
        request = admin_pb2.GetStatsRequest()
        return read(Stats, self._ask_admin("GetStats", request))

    def _ask_admin(self, method: str, request: Message) -> Any:
        response = self._connection.ask(method, request)
        if missing := ", ".join(response.unreachable):
            message = f"the answer is incomplete, because these did not answer: {missing}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return response


def _events(call: Call) -> Events:
    try:
        yield from iter(call.next_event, None)
    finally:
        call.cancel()


def _collect(events: Events) -> Collector:
    collector = Collector()
    with closing(events):
        for event in events:
            collector.add(event)
    return collector
