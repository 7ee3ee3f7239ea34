"""Reads a recording as windows, in order of their start. Blocking: run it in a thread."""

import heapq
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from model_runtime.families.whisper import SAMPLE_RATE, WINDOW_SAMPLES
from slotstream.gateway.media.samples import Samples
from slotstream.gateway.speech.vad import Detector
from slotstream.gateway.speech.windows import Cutter, Pacing, Window


class Recording:
    """`blocks` are [channels, samples]. `glance` lets a short clip go without close listening."""

    def __init__(
        self, blocks: Iterable[Samples], channels: int, pacing: Pacing, *, vad: bool, glance: bool
    ) -> None:
        self._blocks = iter(blocks)
        self._cutters = [Cutter(pacing, channel) for channel in range(channels)]
        self._detectors = [Detector() if vad else None for _ in range(channels)]
        self._glance = vad and glance and channels == 1
        self._samples = 0
        self._waiting: list[tuple[int, int, Window]] = []  # a heap by offset and channel

    @property
    def seconds(self) -> float:
        """Read so far."""
        return self._samples / SAMPLE_RATE

    def steps(self) -> Iterator[list[Window]]:
        """The windows that each block completes, so that hours of silence can be interrupted."""
        head = self._read_head()
        if self._glance and 0 < sum(block.shape[1] for block in head) <= WINDOW_SAMPLES:
            clip = np.concatenate([block[0] for block in head])
            if Detector().speaks_throughout(clip):
                self._samples = len(clip)
                yield [Window(clip, offset=0)]
                return
        for block in itertools.chain(head, self._blocks):
            self._samples += block.shape[1]
            for samples, detector, cutter in zip(
                block, self._detectors, self._cutters, strict=True
            ):
                self._hold(cutter.feed(samples, detector.feed(samples) if detector else None))
            yield self._release(min(cutter.offset for cutter in self._cutters))
        self._hold(window for cutter in self._cutters if (window := cutter.unfinished()))
        yield self._release(self._samples)

    def _read_head(self) -> list[Samples]:
        """All of a recording that fits in one window, or else more than fits."""
        head, length = [], 0
        for block in self._blocks:
            head.append(block)
            length += block.shape[1]
            if length > WINDOW_SAMPLES:
                break
        return head

    def _hold(self, windows: Iterable[Window]) -> None:
        for window in windows:
            heapq.heappush(self._waiting, (window.offset, window.channel, window))

    def _release(self, before: int) -> list[Window]:
        windows = []
        while self._waiting and self._waiting[0][0] < before:
            windows.append(heapq.heappop(self._waiting)[2])
        return windows
