"""Makes timed segments, and reads subtitles back with a library that is not ours."""

import html
from dataclasses import dataclass
from itertools import pairwise

import pysubs2
from rich.cells import cell_len

from slotstream import Segment, Word

BROADCAST = {
    "max_line_width": 42,
    "max_lines": 2,
    "min_duration": 5 / 6,
    "max_duration": 7,
    "min_gap": 2 / 24,
}


@dataclass(frozen=True)
class Shown:
    start: float
    end: float
    lines: list[str]

    @property
    def text(self):
        return " ".join(self.lines)


def segment(text, start=0.0, end=6.0, **fields):
    return Segment(id=0, start=start, end=end, text=text, **fields)


def spoken(text, start=0.0, pace=0.35, **fields):
    """A word every `pace` seconds. Each "_" is a pause as long as a word."""
    words = [
        Word(f" {word}", start + index * pace, start + (index + 1) * pace, 1.0)
        for index, word in enumerate(text.split())
        if word != "_"
    ]
    text = "".join(word.word for word in words)
    return segment(text, words[0].start, words[-1].end, words=words, **fields)


def read_back(text):
    format = "vtt" if text.startswith("WEBVTT") else "srt"
    unescape = html.unescape if format == "vtt" else lambda line: line.replace("\u2060", "")
    return [
        Shown(event.start / 1000, event.end / 1000, [*map(unescape, event.text.split(r"\N"))])
        for event in pysubs2.SSAFile.from_string(text, format_=format)
    ]


def lines_of(cues):
    return [line for cue in cues for line in cue.lines]


def broken_limits(cues, **rules):
    """Returns each limit that is broken, with its cue."""
    rules, slack = BROADCAST | rules, 1e-6
    gaps = [after.start - cue.end for cue, after in pairwise(cues)] + [float("inf")]
    return [
        (name, cue)
        for cue, gap in zip(cues, gaps, strict=False)
        for name, kept in {
            "max_line_width": max(map(cell_len, cue.lines)) <= rules["max_line_width"],
            "max_lines": all(cue.lines) and len(cue.lines) <= rules["max_lines"],
            "min_duration": cue.end - cue.start >= rules["min_duration"] - slack,
            "max_duration": cue.end - cue.start <= rules["max_duration"] + slack,
            "min_gap": gap >= rules["min_gap"] - slack,
        }.items()
        if not kept
    ]
