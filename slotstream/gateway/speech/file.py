"""Transcribes a file: several windows at once, and their results in order."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

from slotstream.gateway.jobs import Job, cancel
from slotstream.gateway.media.audio import AudioReader
from slotstream.gateway.requests import Request
from slotstream.gateway.speech.draft import Draft
from slotstream.gateway.speech.options import Options
from slotstream.gateway.speech.recording import Recording
from slotstream.gateway.speech.transcriber import Transcriber
from slotstream.gateway.speech.transcript import Transcript, Update
from slotstream.gateway.speech.windows import FILE, UNTIMED_FILE, Window
from slotstream_protos.v1.events_pb2 import Event


async def transcribe_file(
    request: Request, options: Options, file: BinaryIO
) -> AsyncGenerator[Event, None]:
    """Every event after Started."""
    # One thread makes every call on the reader, so it is never closed in the middle of a read.
    thread = ThreadPoolExecutor(1, "recording")
    opened = contextlib.ExitStack()

    def open_reader() -> AudioReader:
        reader = AudioReader(
            file,
            track=options.track,
            split_channels=options.split_channels,
            max_seconds=request.settings.max_audio_seconds,
        )
        return opened.enter_context(reader)

    try:
        reader = await asyncio.wrap_future(thread.submit(open_reader))
        async with contextlib.aclosing(_File(request, options, reader, thread).events()) as events:
            async for event in events:
                yield event
    finally:
        thread.submit(opened.close)
        thread.shutdown(wait=False)


class _File:
    def __init__(
        self, request: Request, options: Options, reader: AudioReader, thread: ThreadPoolExecutor
    ) -> None:
        self._request = request
        self._reader = reader
        self._thread = thread
        self._recording = Recording(
            reader.blocks(),
            reader.channels,
            FILE if options.timestamps else UNTIMED_FILE,
            vad=options.vad,
            glance=not options.word_timestamps,
        )
        self._transcriber = Transcriber(request, options, reader.channels)
        self._transcript = Transcript(request, options, reader.channels)
        # A window keeps its place until its events have been taken, which bounds memory.
        self._places = asyncio.Semaphore(request.settings.windows_in_flight)
        self._in_flight: deque[Job[Update]] = deque()

    async def events(self) -> AsyncGenerator[Event, None]:
        starter = Job(self._start_windows)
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
            await cancel(starter.task, *(job.task for job in self._in_flight))
        languages = [channel.language for channel in self._transcriber.channels]
        seconds = self._recording.seconds
        for event in self._transcript.finish(seconds, languages, self._reader.warnings):
            yield event

    async def _start_windows(self, started: Callable[[float], None]) -> None:
        steps = self._recording.steps()
        latest: dict[int, Job[Update]] = {}  # by channel

        def step() -> list[Window] | None:
            return next(steps, None)

        while (windows := await asyncio.wrap_future(self._thread.submit(step))) is not None:
            self._request.audio_seconds = self._recording.seconds
            for window in windows:
                await self._places.acquire()
                if before := latest.get(window.channel):
                    await self._wait_for(before, window.channel)
                latest[window.channel] = self._start(window)
                self._in_flight.append(latest[window.channel])
                started(window.start)

    async def _wait_for(self, before: Job[Update], channel: int) -> None:
        """Waits as long as the next window depends on this one, for its language or its text."""
        if not self._transcriber.is_ready_for(channel):
            await before.responded.wait()
        if not self._transcriber.is_ready_for(channel):
            await asyncio.wait([before.task])

    def _start(self, window: Window) -> Job[Update]:
        async def work(send: Callable[[Update], None]) -> None:
            draft = Draft(self._request.model.tokenizer, window.channel, send, streamed=True)
            await self._transcriber.transcribe(window, draft, send)

        return Job(work)
