"""Finds speech with Silero's voice activity detector."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from model_runtime.config import SAMPLE_RATE
from slotstream.gateway.media.samples import Samples
from slotstream.gateway.speech import silero

FRAME = 512  # samples for each probability
FRAME_SECONDS = FRAME / SAMPLE_RATE
_CONTEXT = 64  # samples of the frame before, which the model sees too

# Lower than Silero's own 0.5, because lost speech costs more than a silent window does.
THRESHOLD = 0.25
# A run of frames is speech once its probabilities add up to this: 0.1 s if the model is sure.
_EVIDENCE = 3.0

# The model misses faint speech, above all after loud speech. So it hears each frame amplified
# until the loudest of the last second has this peak.
_PEAK = 0.1
_MAX_GAIN = 100.0
_GAIN_FRAMES = 32

# `speaks_throughout` listens to three frames in every 19. Any 2 s hold three such glances.
_GLANCE_FRAMES, _GLANCE_PERIOD = 3, 19


class Span(NamedTuple):
    """In seconds."""

    start: float
    end: float

    def overlap(self, start: float, end: float) -> float:
        """The seconds in common, or minus the seconds between."""
        return min(self.end, end) - max(self.start, start)


class SileroVad:
    """Follows one channel."""

    def __init__(self) -> None:
        self._rest: Samples = np.zeros(_CONTEXT, np.float32)
        self._peaks: Samples = np.zeros(_GAIN_FRAMES - 1, np.float32)
        self._state = silero.initial_state()

    def feed(self, samples: Samples) -> Samples:
        """The probability of speech in each frame that these samples complete."""
        frames, gains = self._frames(samples)
        return self._listen(frames * gains) if len(frames) else np.zeros(0, np.float32)

    def speaks_throughout(self, samples: Samples) -> bool:
        """A glance at a whole clip, at a sixth of the cost. True rules out a pause of 2 s."""
        frames, gains = self._frames(samples)
        starts = np.arange(0, len(frames) - _GLANCE_FRAMES, _GLANCE_PERIOD)
        if len(starts) < 4:
            return False
        chosen = (starts[:, None] + np.arange(_GLANCE_FRAMES)).ravel()
        glances = frames[chosen] * gains[chosen]
        heard = self._listen(glances)[_GLANCE_FRAMES - 1 :: _GLANCE_FRAMES] > 0.8
        return bool(heard.mean() >= 0.5 and sliding_window_view(heard, 3).any(axis=1).all())

    def _frames(self, samples: Samples) -> tuple[Samples, Samples]:
        """Returns the whole frames with their context, and the gain of each: [frames, 1]."""
        joined = np.concatenate([self._rest, samples])
        count = (len(joined) - _CONTEXT) // FRAME
        self._rest = joined[count * FRAME :].copy()
        if not count:
            return np.zeros((0, _CONTEXT + FRAME), np.float32), np.zeros((0, 1), np.float32)
        frames = sliding_window_view(joined, _CONTEXT + FRAME)[::FRAME]
        peaks = np.concatenate([self._peaks, np.maximum(frames.max(axis=1), -frames.min(axis=1))])
        self._peaks = peaks[count:]
        recent = sliding_window_view(peaks, _GAIN_FRAMES).max(axis=1)
        return frames, (_PEAK / recent.clip(_PEAK / _MAX_GAIN, _PEAK))[:, None]

    def _listen(self, frames: Samples) -> Samples:
        probabilities, self._state = silero.speech_probabilities(frames, self._state)
        return probabilities


class SpeechTracker:
    """Says when speech starts, and when it has stopped for `silence` seconds."""

    def __init__(self, silence: float) -> None:
        self._silence = round(silence / FRAME_SECONDS)
        self._speaking = False
        self._evidence = 0.0  # of the present run
        # In frames: all so far, the first of the present run, and the one after the last speech.
        self._frames = self._run_start = self._end = 0

    @property
    def end(self) -> float:
        """When speech was last heard."""
        return self._end * FRAME_SECONDS

    @property
    def pause(self) -> float:
        """The seconds since then. A run that may yet turn out to be speech does not count."""
        return max(0, self._run_start - self._end) * FRAME_SECONDS

    def feed(self, probabilities: Samples) -> Iterator[tuple[bool, float]]:
        """Yields each change: whether there is speech now, and since when."""
        for speech, probability in zip(probabilities >= THRESHOLD, probabilities, strict=True):
            self._frames += 1
            if not speech:
                self._evidence, self._run_start = 0.0, self._frames
                if self._speaking and self._frames - self._end >= self._silence:
                    self._speaking = False
                    yield False, self.end
                continue
            self._evidence += float(probability)
            if self._evidence >= _EVIDENCE:
                self._end = self._frames
                if not self._speaking:
                    self._speaking = True
                    yield True, self._run_start * FRAME_SECONDS

    def interrupt(self) -> bool:
        """Ends any speech here. Returns whether there was some."""
        speaking, self._speaking = self._speaking, False
        self._evidence, self._run_start = 0.0, self._frames
        return speaking


def speech_frames(probabilities: Samples) -> list[tuple[int, int]]:
    """Each run of speech, as its first frame and the frame after its last."""
    changes = np.diff(probabilities >= THRESHOLD, prepend=False, append=False)
    runs = np.flatnonzero(changes).reshape(-1, 2).tolist()
    return [(start, end) for start, end in runs if probabilities[start:end].sum() >= _EVIDENCE]


def speech_spans(probabilities: Samples) -> tuple[Span, ...]:
    runs = speech_frames(probabilities)
    return tuple(Span(start * FRAME_SECONDS, end * FRAME_SECONDS) for start, end in runs)


def is_clear_speech(probabilities: Samples) -> bool:
    """Whether the model is sure of at least a short word, which music and noise seldom make it."""
    return int((probabilities > 0.95).sum()) >= 6


def warm_up() -> None:
    """Loads the model. Blocking."""
    SileroVad().feed(np.zeros(FRAME, np.float32))
