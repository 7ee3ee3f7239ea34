"""Transcribes audio as it arrives: provisional text during speech, segments at pauses."""

import asyncio
import contextlib
import itertools
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator

from model_runtime.config import SAMPLE_RATE
from slotstream.errors import SlotstreamError, invalid
from slotstream.gateway.media.samples import PcmDecoder, Samples
from slotstream.gateway.replicas.client import ReplicaLost
from slotstream.gateway.replicas.lease import ReplicaLease
from slotstream.gateway.requests.request import Request
from slotstream.gateway.requests.tasks import cancel
from slotstream.gateway.speech.adapter import ScoredTokens, SpeechAdapter
from slotstream.gateway.speech.segments import group_words
from slotstream.gateway.speech.transcriber import Channel, Transcriber
from slotstream.gateway.speech.transcript import TranscriptBuilder, Update
from slotstream.gateway.speech.vad import SileroVad
from slotstream.gateway.speech.windows import Segmenter, Window
from slotstream.gateway.text.detokenizer import TranscriptDraft
from slotstream_protos.internal.decoder_pb2 import SamplingParams
from slotstream_protos.v1.events_pb2 import Event
from slotstream_protos.v1.speech_pb2 import LiveMode

# Seconds of new audio between provisional passes. A word waits half of this, on average.
_PARTIAL_EVERY = 0.8
# Seconds by which input may be late before what was said so far becomes final.
_STALL = 2.0
# Finished windows that may wait. Beyond them, input is left unread, and so its sender waits.
_BACKLOG = 2
# Bytes decoded and listened to at a time: at most a second, which holds up the loop for 2 ms.
_SLICE = 8_000
# Enough for fast speech in any script. It keeps a loop from holding up the next pass.
_TOKENS_PER_SECOND = 24


def transcribe_live(
    request: Request, adapter: SpeechAdapter, mode: LiveMode, chunks: AsyncIterator[bytes]
) -> AsyncGenerator[Event, None]:
    """Checks the options at once, and gives every event after Started."""
    if adapter.options.split_channels or adapter.options.track is not None:
        raise invalid("live audio has one channel and one track: unset split_channels and track")
    rate = mode.sample_rate if mode.HasField("sample_rate") else SAMPLE_RATE
    listener = _Listener(request, adapter, PcmDecoder(rate, mode.encoding))
    return _events(request, adapter, listener, chunks)


async def _events(
    request: Request, adapter: SpeechAdapter, listener: "_Listener", chunks: AsyncIterator[bytes]
) -> AsyncGenerator[Event, None]:
    transcriber = Transcriber(request, adapter, channels=1)
    transcript = TranscriptBuilder(adapter, channels=1)
    partial = PartialDecoder(request, adapter, transcriber.channels[0])
    updates: deque[Update] = deque()
    draft = TranscriptDraft(adapter.tokenizer, 0, updates.append, streamed=False)

    listening = asyncio.create_task(listener.listen(chunks))
    try:
        while work := await listener.next_window():
            window, finished = work
            if finished:
                await transcriber.transcribe(window, draft, updates.append)
            elif text := await partial.read(window):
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

    def __init__(self, request: Request, adapter: SpeechAdapter, pcm: PcmDecoder) -> None:
        self._request = request
        self._pcm = pcm
        self._vad = SileroVad() if adapter.options.vad else None
        self._segmenter = Segmenter(adapter.endpointing(live=True))
        self._finished: deque[Window] = deque()
        self._heard = asyncio.Event()
        self._taken = asyncio.Event()
        self._closed = False
        self._samples = 0
        self._chunk_start = 0.0
        self._decoded_to = 0.0  # the time up to which audio has been handed out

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
        growth, waited = _PARTIAL_EVERY, 0.0
        while not self._finished:
            if self._closed:
                return None
            if window := self._grown(growth):
                self._decoded_to = self.seconds
                return window, False
            # A sender of long chunks is not late until it has had the time to record another.
            late = waited - (self.seconds - self._chunk_start)
            if late >= _STALL and (window := self._segmenter.cut()):
                return window, True
            self._heard.clear()
            waited += _PARTIAL_EVERY
            growth = 0.0  # If the input stalls, what there is gets shown.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PARTIAL_EVERY):
                    await self._heard.wait()
                growth, waited = _PARTIAL_EVERY, 0.0
        self._taken.set()
        return self._finished.popleft(), True

    def _grown(self, growth: float) -> Window | None:
        if self.seconds - self._decoded_to <= growth:
            return None
        window = self._segmenter.unfinished()
        if window is None or window.speech is None:
            return window
        # The model makes things up from the first syllable, and nothing from a further pause.
        begun = window.seconds - window.speech[0].start > growth / 2
        spoken = window.speech_after(self._decoded_to - window.start) > 0
        return window if begun and spoken else None

    def _flush(self) -> None:
        self._hear(self._pcm.flush())
        if last := self._segmenter.unfinished():
            self._finished.append(last)

    def _hear(self, samples: Samples) -> None:
        self._samples += len(samples)
        self._request.count_audio(self.seconds)
        probabilities = self._vad.feed(samples) if self._vad else None
        if windows := self._segmenter.feed(samples, probabilities):
            self._finished += windows
            self._heard.set()


class PartialDecoder:
    """Decodes a window that is still being spoken, greedily, again and again as it grows.

    Text on which two passes agree prompts the next, which saves its steps and steadies it.
    """

    def __init__(self, request: Request, adapter: SpeechAdapter, channel: Channel) -> None:
        self._request = request
        self._adapter = adapter
        self._channel = channel
        self._start(offset=0, language="")

    async def read(self, window: Window) -> ScoredTokens | None:
        """Returns the text so far, or None if this pass gave nothing worth showing."""
        # The next pass, or the final one, makes up for one that was lost.
        with contextlib.suppress(ReplicaLost):
            async with self._request.lease(window.samples.tobytes(), reuse=False) as lease:
                await lease.encode()
                return await self._read(window, lease)
        return None

    def _start(self, offset: int, language: str) -> None:
        self._subject = (offset, language)
        self._tokens: list[int] = []
        self._logprobs: list[float] = []
        self._agreed = 0  # tokens

    async def _read(self, window: Window, lease: ReplicaLease) -> ScoredTokens | None:
        adapter, options = self._adapter, self._adapter.options
        language = await self._channel.language.guess(window, lease)
        if self._subject != (window.offset, language):
            self._start(window.offset, language)
        prompt = adapter.prompt(language, self._channel.context, timestamps=False)
        tokens, logprobs = self._tokens[: self._agreed], self._logprobs[: self._agreed]
        free = options.spec.max_target_positions - len(prompt)
        room = min(free, round(_TOKENS_PER_SECOND * window.seconds)) - len(tokens)
        if room <= 0:
            return None
        params = SamplingParams(max_new_tokens=room, suppressed=options.params.suppressed)
        new = await adapter.decode(lease, prompt + tokens, params)
        if not new.stopped or new.repeats or new.no_speech:
            self._start(window.offset, language)
            return None
        new_tokens, new_logprobs = adapter.text_only(new.tokens, new.logprobs)
        self._agree(tokens + new_tokens)
        self._tokens, self._logprobs = tokens + new_tokens, logprobs + new_logprobs
        return self._tokens, self._logprobs

    def _agree(self, tokens: list[int]) -> None:
        pairs = zip(self._tokens, tokens, strict=False)
        common = [old for old, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
        # The last word may be half of one, and the model must have something left to say.
        words = group_words(self._adapter.tokenizer, common)[:-1]
        self._agreed = sum(word.token_count for word in words)
