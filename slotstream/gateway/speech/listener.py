"""Listens to live input: cuts it into windows and turns, and says which pass is due."""

import asyncio
import contextlib
import math
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from model_runtime.config import SAMPLE_RATE
from slotstream.errors import SlotstreamError, invalid
from slotstream.gateway.media.audio import too_long
from slotstream.gateway.media.live import LiveDecoder
from slotstream.gateway.media.samples import Samples
from slotstream.gateway.requests.request import Request
from slotstream.gateway.speech import vad
from slotstream.gateway.speech.adapter import SpeechAdapter
from slotstream.gateway.speech.windows import Endpointing, Segmenter, Window
from slotstream_protos.v1.events_pb2 import Committed, Event, SpeechStarted, SpeechStopped
from slotstream_protos.v1.speech_pb2 import Clear, Commit, LiveMode

LiveInput = bytes | Commit | Clear

SILENCE_SECONDS = (0.1, 10.0)  # the range of LiveMode.silence_seconds
# Seconds of new audio between interim passes. A word waits half of this, on average, and a
# committed word one more.
_INTERIM_EVERY = 0.8
_COMMITTED_EVERY = 0.6
# The final pass starts this long before a pause would end the window, but not before the pause
# has lasted the second figure: soft endings that the VAD misses lie there.
_HEAD_START, _SHORTEST_PAUSE = 0.45, 0.15
# Seconds by which input may be late before what was said so far becomes final.
_STALL = 2.0
# Ended windows, and ended turns, that may wait. Beyond them, input is left unread.
_BACKLOG = 2


@dataclass(frozen=True)
class Pass:
    # An early pass is a final one, made in the hope that the present pause will end the window.
    kind: Literal["interim", "early", "final"]
    window: Window


@dataclass(frozen=True)
class TurnEnd:
    id: int
    start: float
    end: float
    cleared: bool


class Listener:
    """A turn is one or more windows. It ends at a long enough pause, a commit or a clear."""

    def __init__(
        self,
        request: Request,
        adapter: SpeechAdapter,
        mode: LiveMode,
        outbox: "asyncio.Queue[Event | None]",
    ) -> None:
        self.endpointing = _read_endpointing(adapter, mode)
        self.interim_results = mode.interim_results or not mode.HasField("interim_results")
        self._request = request
        self._mode = mode
        self._outbox = outbox
        self._every = _COMMITTED_EVERY if mode.committed_text else _INTERIM_EVERY
        rate = mode.sample_rate if mode.HasField("sample_rate") else SAMPLE_RATE
        self._decoder = LiveDecoder(rate, mode.encoding)
        self._vad = vad.SileroVad() if adapter.options.vad else None
        self._speech = vad.SpeechTracker(mode.silence_seconds or self.endpointing.pause(0))
        self._segmenter = Segmenter(self.endpointing)
        self._ended: deque[Window | TurnEnd] = deque()
        self._heard = asyncio.Event()
        self._taken = asyncio.Event()
        self._closed = False
        self._samples = 0
        self._chunk_start = 0.0
        self._decoded_to = 0.0  # the time up to which audio has been handed out
        self._turn = 0
        self._turn_start = 0.0
        self._turn_begun = False  # it has had speech or, without the VAD, a window
        self._early_at = 0.0  # the start of the pause that last had an early pass

    @property
    def seconds(self) -> float:
        return self._samples / SAMPLE_RATE

    @property
    def has_ended(self) -> bool:
        """Whether the window that was last handed out unfinished has ended since."""
        return bool(self._ended)

    async def listen(self, inputs: AsyncIterator[LiveInput]) -> None:
        try:
            with contextlib.closing(self._decoder):
                async for item in inputs:
                    if isinstance(item, bytes):
                        self._chunk_start = self.seconds
                        await self._hear_all(self._decoder.feed(item))
                    else:
                        self._end_turn(cleared=isinstance(item, Clear))
                        await self._catch_up()
                    self._heard.set()
                await self._hear_all(self._decoder.flush())
        except SlotstreamError:
            self._finish_speech(end_turn=True)
            raise
        else:
            self._finish_speech(end_turn=True)
        finally:
            self._closed = True
            self._heard.set()

    async def next_work(self) -> Pass | TurnEnd | None:
        """What has ended, in order, or else the unfinished window once it has paused or grown."""
        growth, waited = self._every, 0.0
        while not self._ended:
            if self._closed:
                return None
            if unfinished := self._paused() or self._grown(growth):
                self._decoded_to = self.seconds
                return unfinished
            # A sender of long chunks is not late until it has had the time to record another.
            if waited - (self.seconds - self._chunk_start) >= _STALL:
                self._finish_speech(end_turn=self._vad is not None and not self._mode.manual_turns)
                if self._ended:
                    break
            self._heard.clear()
            waited += self._every
            growth = 0.0  # If the input stalls, what there is gets shown.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._every):
                    await self._heard.wait()
                growth, waited = self._every, 0.0
        self._taken.set()
        ended = self._ended.popleft()
        return Pass("final", ended) if isinstance(ended, Window) else ended

    def _paused(self) -> Pass | None:
        began = self._speech.end
        enough = self.endpointing.pause(began - self._segmenter.offset / SAMPLE_RATE) - _HEAD_START
        wanted = _SHORTEST_PAUSE if self._mode.manual_turns else max(_SHORTEST_PAUSE, enough)
        if began <= self._early_at or self._speech.pause < wanted:
            return None
        self._early_at = began
        window = self._segmenter.unfinished()
        return Pass("early", window) if window else None

    def _grown(self, growth: float) -> Pass | None:
        if not self.interim_results or self.seconds - self._decoded_to <= growth:
            return None
        window = self._segmenter.unfinished()
        if window is None or window.speech is None:
            return Pass("interim", window) if window else None
        # The model makes things up from the first syllable, and nothing from a further pause.
        begun = window.seconds - window.speech[0].start > growth / 2
        spoken = window.speech_after(self._decoded_to - window.start) > 0
        return Pass("interim", window) if begun and spoken else None

    async def _hear_all(self, pieces: AsyncIterator[Samples]) -> None:
        async for samples in pieces:
            self._hear(samples)
            await self._catch_up()

    async def _catch_up(self) -> None:
        """Lets other requests run, and waits for the model and for the reader of the events."""
        await asyncio.sleep(0)
        await self._outbox.join()
        while max(self._waiting(Window), self._waiting(TurnEnd)) >= _BACKLOG:
            self._heard.set()
            self._taken.clear()
            await self._taken.wait()

    def _waiting(self, kind: type) -> int:
        return sum(isinstance(ended, kind) for ended in self._ended)

    def _hear(self, samples: Samples) -> None:
        self._samples += len(samples)
        self._request.count_audio(self.seconds)
        limit = self._request.settings.max_audio_seconds
        if self._request.kind != "live" and self.seconds > limit:
            raise too_long(limit)
        probabilities = self._vad.feed(samples) if self._vad else None
        if probabilities is not None and self._mode.HasField("vad_threshold"):
            scale = (0, self._mode.vad_threshold, 1), (0, vad.THRESHOLD, 1)
            probabilities = np.interp(probabilities, *scale).astype(np.float32)
        windows = deque(self._segmenter.feed(samples, probabilities))
        for speaking, time in () if probabilities is None else self._speech.feed(probabilities):
            if speaking:
                self._start_speech(time)
                continue
            # The segmenter needs no longer a pause, so it has cut all of this speech.
            while windows and windows[0].start < time:
                self._queue(windows.popleft())
            self._announce(Event(speech_stopped=SpeechStopped(turn=self._turn, time=time)))
            if not self._mode.manual_turns:
                self._close_turn(time, cleared=False)
        for window in windows:
            self._queue(window)

    def _start_speech(self, time: float) -> None:
        if not self._turn_begun:
            self._turn_begun, self._turn_start = True, time
        self._announce(Event(speech_started=SpeechStarted(turn=self._turn, time=time)))

    def _finish_speech(self, *, end_turn: bool) -> None:
        """Makes final what was said so far, although no pause has followed it."""
        self._cut()
        if end_turn and self._turn_begun:
            self._close_turn(self.seconds, cleared=False)

    def _end_turn(self, *, cleared: bool) -> None:
        self._cut()
        while cleared and self._ended and isinstance(self._ended[-1], Window):
            self._ended.pop()
        self._close_turn(self.seconds, cleared=cleared)

    def _cut(self) -> None:
        if window := self._segmenter.cut():
            self._queue(window)
        if self._speech.interrupt():
            stopped = SpeechStopped(turn=self._turn, time=self._speech.end)
            self._announce(Event(speech_stopped=stopped))

    def _close_turn(self, time: float, *, cleared: bool) -> None:
        self._announce(Event(committed=Committed(turn=self._turn, cleared=cleared)))
        self._ended.append(TurnEnd(self._turn, self._turn_start, time, cleared))
        self._turn, self._turn_start, self._turn_begun = self._turn + 1, time, False
        self._heard.set()

    def _queue(self, window: Window) -> None:
        self._ended.append(window)
        self._turn_begun |= self._vad is None
        self._heard.set()

    def _announce(self, event: Event) -> None:
        if self._mode.turn_events:
            self._outbox.put_nowait(event)


def _read_endpointing(adapter: SpeechAdapter, mode: LiveMode) -> Endpointing:
    low, high = SILENCE_SECONDS
    # Written so that NaN fails each test.
    if mode.HasField("silence_seconds") and not low <= round(mode.silence_seconds, 6) <= high:
        raise invalid(f"silence_seconds must be from {low:g} to {high:g}")
    if mode.HasField("vad_threshold") and not 0 < mode.vad_threshold < 1:
        raise invalid("vad_threshold must be above 0 and below 1")
    for name in ("silence_seconds", "vad_threshold"):
        if mode.HasField(name) and not adapter.options.vad:
            raise invalid(f"{name} needs the VAD: unset it, or vad")
    if mode.committed_text and mode.HasField("interim_results") and not mode.interim_results:
        raise invalid("committed_text is a kind of interim result: unset it, or interim_results")
    endpointing = adapter.endpointing(live=True)
    if mode.committed_text:
        # Text that was sent cannot move to the next window, so a full window is cut only in its
        # last moments. It gets longer to find a pause in, and in the end takes the shortest.
        longest = endpointing.longest * 4 / 3
        endpointing = replace(
            endpointing, longest=longest, pause_when_full=0.06, cuts_within=_COMMITTED_EVERY
        )
    return replace(endpointing, longest_pause=mode.silence_seconds or math.inf)
