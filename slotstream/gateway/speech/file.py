"""Transcribes a file: several windows at once, and their results in order."""

import asyncio
import contextlib
import heapq
import io
import itertools
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from typing import BinaryIO

import numpy as np

from model_runtime.config import SAMPLE_RATE
from slotstream.gateway.media.audio import AudioReader
from slotstream.gateway.media.samples import Samples, without_offset
from slotstream.gateway.media.wav import PlainWavReader
from slotstream.gateway.requests.budget import MediaCalls
from slotstream.gateway.requests.request import Request
from slotstream.gateway.requests.tasks import StreamingTask, cancel
from slotstream.gateway.speech.adapter import SpeechAdapter
from slotstream.gateway.speech.transcriber import Transcriber
from slotstream.gateway.speech.transcript import TranscriptBuilder, Update
from slotstream.gateway.speech.vad import SileroVad
from slotstream.gateway.speech.windows import Endpointing, Segmenter, Window
from slotstream.gateway.text.detokenizer import TranscriptDraft
from slotstream_protos.v1.events_pb2 import Event

_Reader = AudioReader | PlainWavReader

_SHORT_SECONDS = 30  # A longer recording has a low priority.
# Until its header has been read, or if that states no length, a recording is judged by its size.
_LARGE_FILE_BYTES, _FEWEST_BYTES_A_SECOND = 1 << 20, 1000
# Audio in memory: for each channel while it is cut, and in the windows that wait for a slot.
_CUTTING_SECONDS, _WAITING_SECONDS = 100, 100
_READER_BYTES = 1 << 19


class Recording:
    """`blocks` are [channels, samples], from `offset` samples on; the first may be empty.

    `glance` lets a short clip go without close listening.
    """

    def __init__(
        self,
        blocks: Iterable[Samples],
        channels: int,
        endpointing: Endpointing,
        *,
        vad: bool,
        glance: bool,
        offset: int = 0,
    ) -> None:
        self._blocks = (without_offset(block) if block.size else block for block in blocks)
        self._offset = offset
        self._segmenters = [Segmenter(endpointing, channel, offset) for channel in range(channels)]
        self._vads = [SileroVad() if vad else None for _ in range(channels)]
        self._glance = vad and glance and channels == 1
        self._longest = round(endpointing.longest * SAMPLE_RATE)
        self._samples = 0
        self.ended = False  # the last step has been taken
        self._waiting: list[tuple[int, int, Window]] = []  # a heap by offset and channel

    @property
    def seconds(self) -> float:
        """Read so far."""
        return self._samples / SAMPLE_RATE

    def steps(self) -> Iterator[list[Window]]:
        """The windows that each block completes, so that hours of silence can be interrupted."""
        while (block := next(self._blocks, None)) is not None and not block.size:
            yield []
        head = self._read_head([] if block is None else [block])
        if self._glance and 0 < sum(block.shape[1] for block in head) <= self._longest:
            clip = head[0][0] if len(head) == 1 else np.concatenate(head, axis=1)[0]
            if SileroVad().speaks_throughout(clip):
                self._samples, self.ended = len(clip), True
                yield [Window(clip, offset=self._offset)]
                return
        for block in itertools.chain((head.pop(0) for _ in range(len(head))), self._blocks):
            self._samples += block.shape[1]
            for samples, vad, segmenter in zip(block, self._vads, self._segmenters, strict=True):
                self._hold(segmenter.feed(samples, vad.feed(samples) if vad else None))
            yield self._release(min(segmenter.offset for segmenter in self._segmenters))
        self._hold(window for segmenter in self._segmenters if (window := segmenter.unfinished()))
        self.ended = True
        yield self._release(self._offset + self._samples)

    def _read_head(self, head: list[Samples]) -> list[Samples]:
        """Returns the blocks to glance at: all that fit in one window, and one more."""
        while self._glance and sum(block.shape[1] for block in head) <= self._longest:
            if (block := next(self._blocks, None)) is None:
                break
            head.append(block)
        return head

    def _hold(self, windows: Iterable[Window]) -> None:
        for window in windows:
            heapq.heappush(self._waiting, (window.offset, window.channel, window))

    def _release(self, before: int) -> list[Window]:
        windows = []
        while self._waiting and self._waiting[0][0] < before:
            windows.append(heapq.heappop(self._waiting)[2])
        return windows


async def transcribe_file(
    request: Request, adapter: SpeechAdapter, file: BinaryIO
) -> AsyncGenerator[Event, None]:
    """Every event after Started."""
    options, limit = adapter.options, request.settings.max_audio_seconds

    def open_reader() -> AudioReader:
        reader = AudioReader(
            file, track=options.track, split_channels=options.split_channels, max_seconds=limit
        )
        return calls.enter_context(reader)

    with MediaCalls(request.budgets.threads) as calls:
        request.long = (size := file.seek(0, io.SEEK_END)) > _LARGE_FILE_BYTES
        if not request.long:
            await request.wait_for_turn()
        plain = None if options.track else PlainWavReader.open(file, limit)
        reader: _Reader = plain if plain else await request.read_media(calls, open_reader)
        request.stated_seconds = reader.stated_seconds
        seconds = reader.stated_seconds or size / _FEWEST_BYTES_A_SECOND
        if reader.stated_seconds:
            request.long = options.excerpt.length(reader.stated_seconds) > _SHORT_SECONDS
        if request.long or not reader.stated_seconds:
            request.end_turn()
        await request.take_memory(_memory_bytes(seconds, reader.channels), until=calls)
        async with contextlib.aclosing(_File(request, adapter, reader, calls).events()) as events:
            async for event in events:
                yield event


def _memory_bytes(seconds: float, channels: int) -> int:
    """Returns the most that a recording holds, besides its windows that have slots."""
    held = min(4 * seconds * channels, _WAITING_SECONDS + _CUTTING_SECONDS * channels)
    return _READER_BYTES + round(held * SAMPLE_RATE) * 4  # float32


class _File:
    def __init__(
        self, request: Request, adapter: SpeechAdapter, reader: _Reader, calls: MediaCalls
    ) -> None:
        self._request = request
        self._tokenizer = adapter.tokenizer
        self._reader = reader
        self._calls = calls
        options, endpointing = adapter.options, adapter.endpointing(live=False)
        glance = not options.word_timestamps
        blocks, offset = options.excerpt.of(reader.blocks()), options.excerpt.offset
        self._recording = Recording(
            blocks, reader.channels, endpointing, vad=options.vad, glance=glance, offset=offset
        )
        self._transcriber = Transcriber(request, adapter, reader.channels)
        self._transcript = TranscriptBuilder(adapter, reader.channels)
        # A window keeps its place until its events have been taken, which bounds memory.
        self._places = asyncio.Semaphore(request.settings.windows_in_flight)
        self._in_flight: deque[StreamingTask[Update]] = deque()

    async def events(self) -> AsyncGenerator[Event, None]:
        starter = StreamingTask(self._start_windows)
        try:
            async for start in starter.results():
                for event in self._transcript.release(before=start):
                    yield event
                async for update in self._in_flight[0].results():
                    for event in self._transcript.add(update):
                        yield event
                self._in_flight.popleft()
                self._places.release()
        finally:
            await cancel(starter.task, *(window.task for window in self._in_flight))
        languages = [channel.language for channel in self._transcriber.channels]
        seconds = self._recording.seconds
        for event in self._transcript.finish(seconds, languages, self._reader.warnings):
            yield event

    async def _start_windows(self, started: Callable[[float], None]) -> None:
        steps = self._recording.steps()
        latest: dict[int, StreamingTask[Update]] = {}  # by channel
        while not self._recording.ended:
            windows = await self._request.read_media(self._calls, steps.__next__)
            self._request.long |= self._recording.seconds > _SHORT_SECONDS
            self._request.count_audio(self._recording.seconds)
            for window in windows:
                await self._places.acquire()
                await self._transcriber.wait_for_room()
                if before := latest.get(window.channel):
                    await self._wait_for(before, window.channel)
                latest[window.channel] = self._start(window)
                self._in_flight.append(latest[window.channel])
                started(window.start)

    async def _wait_for(self, before: StreamingTask[Update], channel: int) -> None:
        """Waits as long as the next window depends on this one, for its language or its text."""
        if not self._transcriber.is_ready_for(channel):
            await before.responded.wait()
        if not self._transcriber.is_ready_for(channel):
            await asyncio.wait([before.task])

    def _start(self, window: Window) -> StreamingTask[Update]:
        async def work(send: Callable[[Update], None]) -> None:
            draft = TranscriptDraft(self._tokenizer, window.channel, send, streamed=True)
            await self._transcriber.transcribe(window, draft, send)

        return StreamingTask(work)
