"""The client for asyncio.

It awaits the blocking client's calls in threads. grpc.aio is not used because it can replace
the status of a call that is refused during its upload with INTERNAL, and a caller must be able
to tell a full queue from a bad file.
"""

import asyncio
import queue
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from typing import Self, Unpack

from slotstream.client.blocking import Client
from slotstream.client.connection import DEFAULT_ADDRESS, Call, Tls
from slotstream.client.options import (
    CaptionOptions,
    Encoding,
    EvictOptions,
    LiveOptions,
    TranscribeOptions,
)
from slotstream.client.reports import Eviction, Model, RunningRequest, Slot, Stats
from slotstream.client.results import Caption, Collector, Event, Transcript
from slotstream.client.uploads import Audio, Clear, Commit, LiveInput, Picture, sendable

Events = AsyncGenerator[Event, None]


class AsyncClient:
    """`Client` with calls to await and streams for `async for`. Cancelling ends the request."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        tls: Tls = False,
        timeout: float | None = None,
    ) -> None:
        self._client = Client(address, api_key=api_key, tls=tls, timeout=timeout)
        self._connection = self._client._connection

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Cancels the calls that are still running."""
        await asyncio.to_thread(self._client.close)

    async def transcribe(
        self, audio: Audio, *, sample_rate: int | None = None, **options: Unpack[TranscribeOptions]
    ) -> Transcript:
        """Transcribes an audio or video file, or an array of samples at `sample_rate`."""
        return (
            await _collect(self.transcribe_stream(audio, sample_rate=sample_rate, **options))
        ).transcript()

    def transcribe_stream(
        self, audio: Audio, *, sample_rate: int | None = None, **options: Unpack[TranscribeOptions]
    ) -> Events:
        """Yields a file's text as it is made."""
        return _events(lambda: self._connection.transcribe(audio, sample_rate, options))

    async def transcribe_live(
        self,
        chunks: AsyncIterable[LiveInput] | Iterable[LiveInput],
        sample_rate: int = 16000,
        encoding: Encoding = "pcm_s16le",
        **options: Unpack[LiveOptions],
    ) -> Events:
        """Yields text while mono samples, or a WebM or Ogg, arrive. A thread reads iterables."""
        source = _Relay(chunks, encoding) if isinstance(chunks, AsyncIterable) else chunks
        events = _events(
            lambda: self._connection.transcribe_live(source, sample_rate, encoding, options)
        )
        try:
            async for event in events:
                yield event
        finally:
            await events.aclose()
            if isinstance(source, _Relay):
                source.close()

    async def caption(self, image: Picture, **options: Unpack[CaptionOptions]) -> Caption:
        """Captions an image, once for each prompt."""
        return (await _collect(self.caption_stream(image, **options))).caption()

    def caption_stream(self, image: Picture, **options: Unpack[CaptionOptions]) -> Events:
        """Yields an image's captions as they are made."""
        return _events(lambda: self._connection.caption(image, options))

    async def list_models(self, *, include_unloaded: bool = False) -> list[Model]:
        """The served models, with their abilities and limits."""
        return await asyncio.to_thread(self._client.list_models, include_unloaded=include_unloaded)

    async def load_model(self, name: str) -> Model:
        """Serves a model that the server's settings list. Returns once it is warm."""
        return await asyncio.to_thread(self._client.load_model, name)

    async def unload_model(self, name: str) -> Model:
        """Stops serving a model. Returns once its requests have ended, and its memory is free."""
        return await asyncio.to_thread(self._client.unload_model, name)

    async def list_slots(
        self, *, model: str | None = None, include_cached: bool = False
    ) -> list[Slot]:
        """The leased slots: none when the server is idle."""
        return await asyncio.to_thread(
            self._client.list_slots, model=model, include_cached=include_cached
        )

    async def list_requests(self, *, model: str | None = None) -> list[RunningRequest]:
        """The running requests, with those that hold no slot."""
        return await asyncio.to_thread(self._client.list_requests, model=model)

    async def evict(self, **selectors: Unpack[EvictOptions]) -> Eviction:
        """Ends the requests that match every selector with ABORTED, and frees their slots."""
        return await asyncio.to_thread(lambda: self._client.evict(**selectors))

    async def stats(self) -> Stats:
        """The counters of every replica and gateway."""
        return await asyncio.to_thread(self._client.stats)


async def _events(start: Callable[[], Call]) -> Events:
    call = start()
    # A thread of its own: in the loop's small pool, quiet streams would hold up the others.
    reader = ThreadPoolExecutor(1, "slotstream-client")
    try:
        while event := await asyncio.wrap_future(reader.submit(call.next_event)):
            yield event
    finally:
        call.cancel()
        reader.shutdown(wait=False)


async def _collect(events: Events) -> Collector:
    collector = Collector()
    async with aclosing(events):
        async for event in events:
            collector.add(event)
    return collector


class _Relay:
    """Hands chunks from the event loop to the thread that sends them, one at a time."""

    def __init__(self, chunks: AsyncIterable[LiveInput], encoding: str) -> None:
        self._ready: queue.SimpleQueue[bytes | Commit | Clear | None] = queue.SimpleQueue()
        self._taken = asyncio.Event()
        self._task = asyncio.create_task(self._pump(chunks, encoding))
        self._task.add_done_callback(lambda _: self._ready.put(None))

    def __iter__(self) -> Iterator[LiveInput]:
        for chunk in iter(self._ready.get, None):
            with suppress(RuntimeError):  # The loop has closed, after the call's end.
                self._task.get_loop().call_soon_threadsafe(self._taken.set)
            yield chunk
        self._task.result()

    def close(self) -> None:
        self._task.cancel()

    async def _pump(self, chunks: AsyncIterable[LiveInput], encoding: str) -> None:
        async for chunk in chunks:
            self._taken.clear()
            self._ready.put(sendable(chunk, encoding))
            await self._taken.wait()
