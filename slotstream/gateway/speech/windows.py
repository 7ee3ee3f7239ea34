"""Cuts a stream of audio into windows at its pauses, holding no more than one window of it."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from model_runtime.config import SAMPLE_RATE
from slotstream.gateway.media.samples import Samples
from slotstream.gateway.speech import vad
from slotstream.gateway.speech.vad import FRAME, FRAME_SECONDS, SileroVad, Span

# No segment spans a pause this long, and no window begins or ends with one.
LONG_PAUSE = 2.0
# What is kept of such a pause, for soft sounds that the VAD misses.
_MARGIN = 0.5
# What a second of unused window costs, where a cut in the middle of a word costs about 1.5.
_COST_PER_SECOND = 0.06
_SPEECH_LEVEL = 0.06  # RMS


@dataclass(frozen=True)
class Prefix:
    """Text that a decoding continues from."""

    language: str
    tokens: list[int]
    logprobs: list[float]


@dataclass(frozen=True)
class Window:
    samples: Samples
    offset: int  # samples before it in the recording
    channel: int = 0
    speech: tuple[Span, ...] | None = None  # from the window's start; None until measured
    clear: bool = False  # the VAD is sure of some of that speech
    prefix: Prefix | None = None  # what its text must begin with, since that has been committed
    usual_language: str = ""  # of the window that it was cut from
    alone: bool = False  # for a second look, with no prompt

    @property
    def start(self) -> float:
        return self.offset / SAMPLE_RATE

    @property
    def seconds(self) -> float:
        return len(self.samples) / SAMPLE_RATE

    def heard_as(self, probabilities: Samples) -> "Window":
        spans = vad.speech_spans(probabilities)
        return replace(self, speech=spans, clear=vad.is_clear_speech(probabilities))

    def speech_after(self, seconds: float) -> float:
        assert self.speech is not None
        return sum(max(0.0, span.overlap(seconds, self.seconds)) for span in self.speech)

    def after(self, seconds: float) -> "Window":
        """The rest of the window, from a little before its next speech."""
        assert self.speech is not None
        later = [span for span in self.speech if span.end > seconds]
        skip = round(max(seconds, later[0].start - _MARGIN) * SAMPLE_RATE)
        shift = skip / SAMPLE_RATE
        speech = tuple(Span(max(0.0, span.start - shift), span.end - shift) for span in later)
        moved = replace(self, samples=self.samples[skip:], offset=self.offset + skip)
        return replace(moved, speech=speech, clear=False, prefix=None)

    def around(
        self, stretch: Span, language: str
    ) -> tuple["Window | None", "Window", "Window | None"]:
        """Cuts in the pauses on both sides of a stretch. A side without speech is None."""
        assert self.speech is not None
        before = [span for span in self.speech if span.end <= stretch.start]
        after = [span for span in self.speech if span.start >= stretch.end]
        last = max(stretch.end, *(span.end for span in self.speech if span not in after))
        left = (before[-1].end + stretch.start) / 2 if before else 0.0
        right = (last + after[0].start) / 2 if after else self.seconds

        def part(start: float, end: float) -> Window:
            first, final = round(start * SAMPLE_RATE), round(end * SAMPLE_RATE)
            samples, offset = self.samples[first:final], self.offset + first
            return Window(samples, offset, self.channel, usual_language=language)

        return (
            part(0.0, min(left, before[-1].end + _MARGIN)) if before else None,
            part(max(left, stretch.start - _MARGIN), min(right, last + _MARGIN)),
            part(max(right, after[0].start - _MARGIN), self.seconds) if after else None,
        )

    def by_itself(self) -> "Window":
        """Returns it for a second look, amplified to the level of ordinary speech."""
        level, peak = float(self.samples.std()), float(np.abs(self.samples).max())
        gain = max(1.0, min(_SPEECH_LEVEL / (level + 1e-9), 1 / (peak + 1e-9)))
        return replace(self, samples=self.samples * np.float32(gain), alone=True)

    def emptied(self) -> "Window":
        """Returns it with its length, and none of its memory."""
        return replace(self, samples=np.broadcast_to(np.float32(0), self.samples.shape))

    def halves(self) -> tuple["Window", "Window"]:
        """Cuts where the middle third is quietest. Their speech is yet to be measured."""
        third = len(self.samples) // FRAME // 3
        quietest = int(_loudness(self.samples, 3 * third)[third : 2 * third].argmin())
        cut = (third + quietest) * FRAME
        first = replace(self, samples=self.samples[:cut], speech=None, clear=False)
        return first, replace(first, samples=self.samples[cut:], offset=self.offset + cut)


async def measured(window: Window) -> Window:
    """Returns the window with its speech spans, running the VAD if that has not been done."""
    if window.speech is not None:
        return window
    return window.heard_as(await asyncio.to_thread(SileroVad().feed, window.samples))


@dataclass(frozen=True)
class Endpointing:
    """When a window ends. All in seconds."""

    longest: float
    # A pause of this length ends it. From the first to the second, as the window fills.
    pause_when_empty: float
    pause_when_full: float
    longest_pause: float = math.inf  # a bound on both
    # A full window is cut at most this far from its end. None: in its last third.
    cuts_within: float | None = None

    @property
    def earliest_cut(self) -> float:
        return self.longest - (self.cuts_within or self.longest / 3)

    def pause(self, filled: float) -> float:
        bounds = (self.pause_when_empty, self.pause_when_full)
        return min(self.longest_pause, float(np.interp(filled, (0.0, self.longest), bounds)))


# Short enough to decode again every second, long enough to give the model some context.
LIVE = Endpointing(15.0, 0.9, 0.25)


class Segmenter:
    """Cuts one channel. Without probabilities, all of it is kept and cut where it is quietest."""

    def __init__(self, endpointing: Endpointing, channel: int = 0, offset: int = 0) -> None:
        self._endpointing = endpointing
        self._channel = channel
        self._samples: Samples = np.zeros(0, np.float32)
        self._probabilities: Samples = np.zeros(0, np.float32)
        self._measured = True
        self.offset = offset  # no later window starts before this sample

    def feed(self, samples: Samples, probabilities: Samples | None) -> list[Window]:
        self._samples = np.concatenate([self._samples, samples])
        if probabilities is None:
            self._measured = False
            self._probabilities = np.ones(len(self._samples) // FRAME, np.float32)
        else:
            self._probabilities = np.concatenate([self._probabilities, probabilities])
        windows = []
        while (runs := self._skip_silence()) and (end := self._find_end(runs)):
            windows.append(self._window(end * FRAME))
            self._drop(end)
        return windows

    def unfinished(self) -> Window | None:
        """The speech that no window has taken yet. At the end of the input, the last window."""
        left = vad.speech_frames(self._probabilities) if self._measured else len(self._samples)
        return self._window(len(self._samples)) if left else None

    def cut(self) -> Window | None:
        """Ends the unfinished window here, although more audio may follow."""
        if (window := self.unfinished()) is None:
            return None
        # The VAD has yet to judge a frame that is not whole, so the next window has it too.
        frames = len(self._probabilities)
        length = frames * FRAME if self._measured else len(self._samples)
        self._samples, self._probabilities = self._samples[length:], self._probabilities[frames:]
        self.offset += length
        return window

    def _skip_silence(self) -> list[tuple[int, int]]:
        runs = vad.speech_frames(self._probabilities)
        if not self._measured:
            return runs
        if not runs:
            # Twice the pause, since the last frames may yet turn out to be the start of speech.
            self._drop(max(0, len(self._probabilities) - 2 * _frames(LONG_PAUSE)))
        elif runs[0][0] >= _frames(LONG_PAUSE):
            self._drop(runs[0][0] - _frames(_MARGIN))
            return vad.speech_frames(self._probabilities)
        return runs

    def _find_end(self, runs: Sequence[tuple[int, int]]) -> int | None:
        """The frame before which the first window ends, if that is known yet."""
        longest = round(self._endpointing.longest * SAMPLE_RATE)
        next_starts = [start for start, _ in runs[1:]] + [len(self._probabilities)]
        for (_, end), next_start in zip(runs, next_starts, strict=True):
            pause = self._endpointing.pause(end * FRAME_SECONDS)
            cut = end + _frames(min(_MARGIN, pause / 2))
            if next_start - end >= _frames(pause) and cut * FRAME <= longest:
                return cut
        return self._best_cut(longest // FRAME) if len(self._samples) > longest else None

    def _best_cut(self, limit: int) -> int:
        """The clearest pause near the end of the window, a late one if several will do."""
        unused = np.arange(limit, 0, -1) * FRAME_SECONDS
        # The VAD passes over the short gaps between words; loudness shows them.
        cost = _smooth(self._probabilities[:limit], 7) + _loudness(self._samples, limit)
        earliest = int(limit * self._endpointing.earliest_cut / self._endpointing.longest + 1e-6)
        return earliest + int((cost + unused * _COST_PER_SECOND)[earliest:].argmin())

    def _window(self, length: int) -> Window:
        window = Window(self._samples[:length], self.offset, self._channel)
        if self._measured:
            window = window.heard_as(self._probabilities[: length // FRAME])
        if window.speech and window.seconds - window.speech[-1].end >= LONG_PAUSE:
            length = round((window.speech[-1].end + _MARGIN) * SAMPLE_RATE)
        # A view would keep all that was held alive with it.
        return replace(window, samples=window.samples[:length].copy())

    def _drop(self, frames: int) -> None:
        self._samples = self._samples[frames * FRAME :]
        self._probabilities = self._probabilities[frames:]
        self.offset += frames * FRAME


def _frames(seconds: float) -> int:
    return round(seconds / FRAME_SECONDS)


def _loudness(samples: Samples, frames: int) -> Samples:
    """Returns from 0 to 1 for each of the first frames, where 1 is the level of speech."""
    level = samples[: frames * FRAME].reshape(frames, FRAME).std(axis=1)
    return _smooth(np.minimum(1.0, level / (np.percentile(level, 75) + 1e-9)), 5)


def _smooth(values: Samples, width: int) -> Samples:
    """A moving mean. What lies past the ends counts as loud speech."""
    padded = np.pad(values, width // 2, constant_values=1.0)
    return np.convolve(padded, np.full(width, 1 / width), mode="valid").astype(np.float32)
