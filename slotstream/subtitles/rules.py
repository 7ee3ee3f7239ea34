"""The limits that subtitles keep to. The defaults are those common among broadcasters."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

LINE_WIDTH = 42
_FRAME = 1 / 24  # seconds; two of these are also two frames at any higher rate
_MIN_DURATION = 20 * _FRAME
# Cues of fewer columns come so fast that, shown for the usual time, they would fall ever further
# behind the speech. Their default is shorter in proportion.
_SMALL_CUE = 32
_MOST_LINES = 10
_MOST_SECONDS = 3600


class SubtitleOptions(TypedDict, total=False):
    """The keywords beside `max_line_width`. Times are in seconds."""

    max_lines: int
    min_duration: float | None
    max_duration: float
    min_gap: float
    max_chars_per_second: float


@dataclass(frozen=True)
class SubtitleRules:
    max_line_width: int = LINE_WIDTH
    max_lines: int = 2
    min_duration: float | None = None  # None: 5/6 s, or less for a small cue
    max_duration: float = 7.0
    min_gap: float = 2 * _FRAME
    max_chars_per_second: float = 17.0

    def __post_init__(self) -> None:
        """Each message begins with the option's name. Written so that NaN fails each test."""
        if self.max_line_width < 2:
            raise ValueError("max_line_width must be at least 2")
        if not 1 <= self.max_lines <= _MOST_LINES:
            raise ValueError(f"max_lines must be from 1 to {_MOST_LINES}")
        for name in ("min_duration", "max_duration", "min_gap"):
            if not 0 <= (getattr(self, name) or 0) <= _MOST_SECONDS:
                raise ValueError(f"{name} must be from 0 to {_MOST_SECONDS} seconds")
        if self.longest < self.shortest:
            least = self.shortest / 1000
            raise ValueError(f"max_duration must be at least the shortest duration, {least:g} s")
        if not self.max_chars_per_second >= 1:
            raise ValueError("max_chars_per_second must be at least 1")

    # In milliseconds, as files have them, and rounded to the side that keeps the limit.

    @property
    def shortest(self) -> int:
        usual = _MIN_DURATION * min(1, self.max_line_width * self.max_lines / _SMALL_CUE)
        return max(1, _rounded_up(usual if self.min_duration is None else self.min_duration))

    @property
    def longest(self) -> int:
        return -_rounded_up(-self.max_duration)

    @property
    def gap(self) -> int:
        return _rounded_up(self.min_gap)

    def reading_time(self, columns: int) -> int:
        return _rounded_up(columns / self.max_chars_per_second)


def channel_name(channel: int, names: Sequence[str]) -> str:
    """Returns the given name, or else one with the number that `Segment.channel` has."""
    given = " ".join(names[channel].split()) if channel < len(names) else ""
    return given or f"Channel {channel}"


def _rounded_up(seconds: float) -> int:
    return math.ceil(seconds * 1000 - 1e-6)
