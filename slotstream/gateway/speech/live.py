"""Transcribes audio as it arrives: provisional text during speech, segments at pauses."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator

from model_runtime.families.whisper import SAMPLE_RATE
from slotstream.errors import SlotstreamError, invalid
from slotstream.gateway.media.samples import PcmDecoder, Samples
from slotstream.gateway.requests.request import Request
from slotstream.gateway.requests.tasks import cancel
from slotstream.gateway.speech.options import Options
from slotstream.gateway.speech.partial import Preview
from slotstream.gateway.speech.transcriber import Transcriber
from slotstream.gateway.speech.transcript import Transcript, Update
from slotstream.gateway.speech.vad import Detector
from slotstream.gateway.speech.windows import LIVE, Cutter, Window
from slotstream.gateway.text.deltas import Draft
from slotstream_protos.v1.events_pb2 import Event
from slotstream_protos.v1.speech_pb2 import LiveMode

# Seconds of new audio between provisional passes. A word waits half of this, on average.
_PREVIEW_EVERY = 0.8
# Seconds by which input may be late before what was said so far becomes final.
_STALL = 2.0
# Finished windows that may wait. Beyond them, input is left unread, and so its sender waits.
_BACKLOG = 2
# Bytes decoded and listened to at a time: at most a second, which holds up the loop for 2 ms.
_SLICE = 8_000


def transcribe_live(
    request: Request, options: Options, mode: LiveMode, chunks: AsyncIterator[bytes]
) -> AsyncGenerator[Event, None]:
    """Checks the options at once, and gives every event after Started."""
    if options.split_channels or options.track is not None:
        raise invalid("live audio has one channel and one track: unset split_channels and track")
    rate = mode.sample_rate if mode.HasField("sample_rate") else SAMPLE_RATE
    listener = _Listener(request, PcmDecoder(rate, mode.encoding), vad=options.vad)
    return _events(request, options, listener, chunks)


async def _events(
    request: Request, options: Options, listener: "_Listener", chunks: AsyncIterator[bytes]
) -> AsyncGenerator[Event, None]:
    transcriber = Transcriber(request, options, channels=1)
    transcript = Transcript(request, options, channels=1)
    preview = Preview(request, options, transcriber.channels[0])
    updates: deque[Update] = deque()
    draft = Draft(request.model.tokenizer, 0, updates.append, streamed=False)

    listening = asyncio.create_task(listener.listen(chunks))
    try:
        while work := await listener.next_window():
            window, finished = work
            if finished:
                await transcriber.transcribe(window, draft, updates.append)
            elif text := await preview.read(window):
                draft.show(*text)
            while updates:
                for event in transcript.add(updates.popleft()):
                    yield event
        await listening
    finally:
        await cancel(listening)
    for event in transcript.finish(listener.seconds, [transcriber.channels[0].language]):
        yield event


class _Listener:
    """Cuts the input into windows while the model works on earlier ones."""

    def __init__(self, request: Request, pcm: PcmDecoder, *, vad: bool) -> None:
        self._request = request
        self._pcm = pcm
        self._detector = Detector() if vad else None
        self._cutter = Cutter(LIVE)
        self._finished: deque[Window] = deque()
        self._heard = asyncio.Event()
        self._taken = asyncio.Event()
        self._closed = False
        self._samples = 0
        self._chunk_start = 0.0
        self._previewed = 0.0  # the time up to which audio has been handed out

    @property
    def seconds(self) -> float:
        return self._samples / SAMPLE_RATE

    async def listen(self, chunks: AsyncIterator[bytes]) -> None:
        try:
            async for chunk in chunks:
                self._chunk_start = self.seconds
                for first in range(0, len(chunk), _SLICE):
                    self._hear(self._pcm.feed(chunk[first : first + _SLICE]))
                    while len(self._finished) >= _BACKLOG:
                        self._taken.clear()
                        await self._taken.wait()
                    await asyncio.sleep(0)
                self._heard.set()
        except SlotstreamError:
            self._flush()
            raise
        else:
            self._flush()
        finally:
            self._closed = True
            self._heard.set()

    async def next_window(self) -> tuple[Window, bool] | None:
        """A finished window if one waits, or else the unfinished one once it has grown."""
        growth, waited = _PREVIEW_EVERY, 0.0
        while not self._finished:
            if self._closed:
                return None
            if window := self._grown(growth):
                self._previewed = self.seconds
                return window, False
            # A sender of long chunks is not late until it has had the time to record another.
            late = waited - (self.seconds - self._chunk_start)
            if late >= _STALL and (window := self._cutter.cut()):
                return window, True
            self._heard.clear()
            waited += _PREVIEW_EVERY
            growth = 0.0  # If the input stalls, what there is gets shown.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PREVIEW_EVERY):
                    await self._heard.wait()
                growth, waited = _PREVIEW_EVERY, 0.0
        self._taken.set()
        return self._finished.popleft(), True

    def _grown(self, growth: float) -> Window | None:
        if self.seconds - self._previewed <= growth:
            return None
        window = self._cutter.unfinished()
        if window is None or window.speech is None:
            return window
        # The model makes things up from the first syllable, and nothing from a further pause.
        begun = window.seconds - window.speech[0].start > growth / 2
        spoken = window.speech_after(self._previewed - window.start) > 0
        return window if begun and spoken else None

    def _flush(self) -> None:
        self._hear(self._pcm.flush())
        if last := self._cutter.unfinished():
            self._finished.append(last)

    def _hear(self, samples: Samples) -> None:
        self._samples += len(samples)
        self._request.audio_seconds = self.seconds
        probabilities = self._detector.feed(samples) if self._detector else None
        if windows := self._cutter.feed(samples, probabilities):
            self._finished += windows
            self._heard.set()
