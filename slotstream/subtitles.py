"""Writes segments as SRT or WebVTT subtitles."""

import html
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate

from slotstream.client.results import Segment

LINE_WIDTH = 42
VTT_HEADER = "WEBVTT\n\n"

_LINES_IN_A_CUE = 2
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\x7f-\x9f]")
# Chinese and Japanese may break between any two characters, but not before closing punctuation.
_IDEOGRAPH = "\u3040-\u30ff\u3400-\u9fff"
_CLOSING = "、。，．！？：；）」』ー,.!?"
_PIECE = re.compile(rf"[{_IDEOGRAPH}][{_CLOSING}]*|[^\s{_IDEOGRAPH}]+")
# SRT has no escapes. An invisible word joiner keeps players from reading these as markup.
_SRT_MARKUP = re.compile(r"<(?=\s*[/a-zA-Z])|\{(?=\\|[a-zA-Z]:)|\\(?=[Nnh])|--(?=>)")


@dataclass(frozen=True)
class Cue:
    """Internal: what is on the screen at one time."""

    start: float
    end: float
    lines: list[str]

    def srt(self, number: int) -> str:
        text = _SRT_MARKUP.sub("\\g<0>\u2060", "\n".join(self.lines))
        return f"{number}\n{self._times(',')}\n{text}\n\n"

    def vtt(self) -> str:
        text = html.escape("\n".join(self.lines), quote=False)
        return f"{self._times('.')}\n{text}\n\n"

    def _times(self, decimal_mark: str) -> str:
        start = round(self.start * 1000)
        end = max(round(self.end * 1000), start + 1)
        return f"{_clock(start, decimal_mark)} --> {_clock(end, decimal_mark)}"


def to_srt(segments: Iterable[Segment], *, max_line_width: int = LINE_WIDTH) -> str:
    """SubRip text, with at most two lines of `max_line_width` columns in a cue."""
    return "".join(cue.srt(n) for n, cue in enumerate(_in_order(segments, max_line_width), 1))


def to_vtt(segments: Iterable[Segment], *, max_line_width: int = LINE_WIDTH) -> str:
    """WebVTT text, with at most two lines of `max_line_width` columns in a cue."""
    return VTT_HEADER + "".join(cue.vtt() for cue in _in_order(segments, max_line_width))


def cues(segment: Segment, max_line_width: int) -> Iterator[Cue]:
    """Internal: cuts a segment into cues, timed by its words or else by their share of its text."""
    if max_line_width < 2:
        raise ValueError("max_line_width must be at least 2")
    text = _plain(segment.text)
    lines = _wrap(text, max_line_width)
    times = _letter_times(segment, _letters(text))
    first = 0
    for index in range(0, len(lines), _LINES_IN_A_CUE):
        shown = lines[index : index + _LINES_IN_A_CUE]
        after = first + sum(map(_letters, shown))
        yield Cue(times[first][0], times[after - 1][1], shown)
        first = after


def _in_order(segments: Iterable[Segment], max_line_width: int) -> list[Cue]:
    """The cues of separate channels interleave."""
    every = (cue for segment in segments for cue in cues(segment, max_line_width))
    return sorted(every, key=lambda cue: cue.start)


def _plain(text: str) -> str:
    return " ".join(_CONTROL.sub("", text).split())


def _letters(text: str) -> int:
    return len(text) - text.count(" ")


def _letter_times(segment: Segment, letters: int) -> list[tuple[float, float]]:
    spans = [(word.start, word.end, _letters(_plain(word.word))) for word in segment.words]
    if sum(count for _, _, count in spans) != letters:
        spans = [(segment.start, segment.end, letters)]
    return [
        (start + (end - start) * index / count, start + (end - start) * (index + 1) / count)
        for start, end, count in spans
        for index in range(count)
    ]


def _wrap(text: str, width: int) -> list[str]:
    """As few lines as fit, and even ones, so that no cue is a lone word that flashes by."""
    columns = [0, *accumulate(map(_columns, text))]
    pieces = [piece.span() for piece in _PIECE.finditer(text)]
    best = _fill(text, columns, pieces, width)
    widest = max((columns[end] - columns[start] for start, end in pieces), default=width)
    for narrower in range(width - 1, max(widest, 2) - 1, -1):
        lines = _fill(text, columns, pieces, narrower)
        if len(lines) > len(best):
            break
        best = lines
    return best


def _fill(text: str, columns: list[int], pieces: list[tuple[int, int]], width: int) -> list[str]:
    lines: list[tuple[int, int]] = []
    for start, end in pieces:
        fits = columns[end] - columns[start] <= width
        for first, after in [(start, end)] if fits else [(at, at + 1) for at in range(start, end)]:
            if lines and columns[after] - columns[lines[-1][0]] <= width:
                first = lines.pop()[0]
            lines.append((first, after))
    return [text[start:end] for start, end in lines]


def _columns(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me", "Cf"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


def _clock(milliseconds: int, decimal_mark: str) -> str:
    seconds, milliseconds = divmod(milliseconds, 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{seconds:02}{decimal_mark}{milliseconds:03}"
