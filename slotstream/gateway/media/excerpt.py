"""Takes the part of a recording that a request asks for."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from model_runtime.config import SAMPLE_RATE
from slotstream.errors import invalid
from slotstream.gateway.media.samples import Samples


@dataclass(frozen=True)
class Excerpt:
    """In seconds, on the recording's clock."""

    start: float = 0.0
    end: float = math.inf

    def __post_init__(self) -> None:
        # Written so that NaN fails each test.
        if not 0 <= self.start * SAMPLE_RATE < math.inf:
            raise invalid(f"start_seconds must be a time from 0 on, not {self.start:g}")
        if not self.end > self.start:
            raise invalid(f"end_seconds must be after the start, {self.start:g}, not {self.end:g}")

    @property
    def offset(self) -> int:
        """Samples before it."""
        return round(self.start * SAMPLE_RATE)

    def length(self, recording_seconds: float) -> float:
        return max(0.0, min(self.end, recording_seconds) - self.start)

    def of(self, blocks: Iterable[Samples]) -> Iterator[Samples]:
        """Yields an empty block for each before the start, and reads none after the end."""
        last = self.end * SAMPLE_RATE
        position = 0
        for block in blocks:
            stop = round(min(block.shape[1], last - position))
            yield block[:, max(0, self.offset - position) : stop]
            position += block.shape[1]
            if position >= last:
                return
        if self.offset and position <= self.offset:
            seconds = position / SAMPLE_RATE
            raise invalid(f"the start, {self.start:g} s, is past the end, at {seconds:.1f} s")
