"""Groups pieces into lines and cues at the least total cost, by dynamic programming."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from slotstream.subtitles.grammar import bare
from slotstream.subtitles.pieces import Piece
from slotstream.subtitles.rules import SubtitleRules

LONG_PAUSE = 2000  # milliseconds; no cue spans one
# Bounds the search where the options or the times do not. Ordinary cues hold about 15.
_MOST_PIECES = 100

# What it costs to end a line at each kind of place.
_AT_SENTENCE_END = 0.0
_AT_CLAUSE_END = 2.0
_BEFORE_CONJUNCTION = 4.5
_BEFORE_PREPOSITION = 6.0
_BEFORE_ARTICLE = 7.0
_BETWEEN_WORDS = 9.0
_AFTER_LEANING_WORD = 14.0
_AFTER_FUNCTION_WORD = 35.0
_INSIDE_WORD = 50.0
# What a pause takes off that, from this many milliseconds on.
_PAUSE_DISCOUNT, _CLEAR_PAUSE = 4.0, 500
_SEGMENT_DISCOUNT = 1.5
_CUE_END_WEIGHT = 1.5  # A cue's end is felt more than a line's.

# What each fault of a cue costs.
_EACH_CUE = 3.0
_EMPTY = 4.0  # in full for a cue with nothing in it
_UNEVEN = 16.0  # for the spread of its lines' widths
_RUN_ON = 6.0  # It begins a sentence that it does not end, or the other way round, beside another.
_PER_SECOND_OF_PAUSE = 8.0
_PER_SECOND_TOO_FAST = 4.0
_TOO_SHORT, _PER_SECOND_TOO_SHORT = 15.0, 60.0  # It would hold the next cue back.

_CLOSERS = r"[\s\"'»«”“’)\]」』）]*$"
_SENTENCE_END = re.compile(rf"[.!?…。！？؟।۔።။។]{_CLOSERS}")
_CLAUSE_END = re.compile(rf"[,;:—–)、，；：،؛၊]{_CLOSERS}|^-+$")
_TITLE_OR_INITIAL = re.compile(r"\W*([A-HJ-ZА-Я]|Mrs?|Ms|Dr|Prof|St|Sra?|Hr|Fr|Nr|Mt|Mme|vs)\.")


@dataclass(frozen=True)
class CueText:
    """The lines of a cue, and when they are spoken, in milliseconds."""

    lines: list[str]
    pieces: int
    start: int
    end: int


class _Layout(NamedTuple):
    """Lines that reach from some piece to the end of a cue."""

    lines: int
    cost: float  # of its breaks, and of its squared widths
    breaks: tuple[int, ...]


def choose_cues(pieces: Sequence[Piece], rules: SubtitleRules, indent: int) -> list[CueText]:
    """`indent` is the columns that a label takes from each cue's first line."""
    search = _CutSearch(pieces, rules, indent)
    # For each number of pieces: their least cost, and where the last cue's lines begin.
    best: list[tuple[float, tuple[int, ...]]] = [(0.0, ())]
    for end in range(1, len(pieces) + 1):
        best.append(min((best[starts[0]][0] + cost, starts) for cost, starts in search.cues(end)))
    cues, end = [], len(pieces)
    while end:
        starts = best[end][1]
        lines = [_joined(pieces[first:after]) for first, after in pairwise([*starts, end])]
        cues.append(CueText(lines, end - starts[0], pieces[starts[0]].start, pieces[end - 1].end))
        end = starts[0]
    return cues[::-1]


def _joined(pieces: Sequence[Piece]) -> str:
    return "".join(" " * piece.spaced + piece.text for piece in pieces).lstrip(" ")


class _CutSearch:
    """Place `i` lies before piece `i`."""

    def __init__(self, pieces: Sequence[Piece], rules: SubtitleRules, indent: int) -> None:
        self._pieces, self._rules, self._indent = pieces, rules, indent
        self._shortest, self._longest, self._gap = rules.shortest, rules.longest, rules.gap
        pairs = list(pairwise(pieces))
        self._edges = [0, *accumulate(piece.spaced + piece.width for piece in pieces)]
        self._pauses = [0, *(after.start - before.end for before, after in pairs), 0]
        self._stops = [True, *(_ends_sentence(*pair) for pair in pairs), True]
        self._costs = [0.0, *(_break_cost(*pair) for pair in pairs), 0.0]

    def cues(self, end: int) -> list[tuple[float, tuple[int, ...]]]:
        """Returns each cue that may end at this place: its cost, and where its lines begin."""
        pieces = self._pieces
        found: list[tuple[float, tuple[int, ...]]] = []
        tails = {end: _Layout(0, 0.0, ())}
        inner_stops, inner_pauses = 0, 0.0
        for first in range(end - 1, max(end - _MOST_PIECES, 0) - 1, -1):
            tails[first] = layout = self._lay_out(first, end, tails, indent=0)
            if self._indent:
                layout = self._lay_out(first, end, tails, self._indent)
            too_long = pieces[end - 1].end - pieces[first].start > self._longest
            if found and (too_long or layout.lines > self._rules.max_lines):
                break
            cost = self._shape_cost(first, end, layout) + self._time_cost(first, end)
            cost += _CUE_END_WEIGHT * self._costs[end] + _PER_SECOND_OF_PAUSE * inner_pauses
            if inner_stops:
                cost += _RUN_ON * (2 - self._stops[first] - self._stops[end])
            found.append((cost, (first, *layout.breaks)))
            if pieces[first].begins_turn or self._pauses[first] >= LONG_PAUSE:
                break
            inner_stops += self._stops[first]
            inner_pauses += max(0, self._pauses[first] - _CLEAR_PAUSE) / 1000
        return found

    def _width(self, first: int, after: int) -> int:
        return self._edges[after] - self._edges[first] - self._pieces[first].spaced

    def _lay_out(self, first: int, end: int, tails: dict[int, _Layout], indent: int) -> _Layout:
        """Returns the best of the layouts with the fewest lines."""
        limit = self._rules.max_line_width
        best = _Layout(_MOST_PIECES + 1, math.inf, ())
        for after in range(end, first, -1):
            width = indent + self._width(first, after)
            if width > limit:
                continue
            tail = tails[after]
            if tail.lines >= best.lines:
                break
            cost = tail.cost + _UNEVEN * (width / limit) ** 2
            if after == end:
                return _Layout(1, cost, ())
            if (cost := cost + self._costs[after]) < best.cost:
                best = _Layout(tail.lines + 1, cost, (after, *tail.breaks))
        return best

    def _shape_cost(self, first: int, end: int, layout: _Layout) -> float:
        filled = (self._indent + self._width(first, end)) / self._rules.max_line_width  # lines
        if_even = _UNEVEN * filled**2 / layout.lines
        return _EACH_CUE + layout.cost - if_even + _EMPTY * max(0.0, 1 - filled) ** 2

    def _time_cost(self, first: int, end: int) -> float:
        room = self._longest
        if end < len(self._pieces):
            room = min(room, self._pieces[end].start - self._gap - self._pieces[first].start)
        reading = 1000 * self._width(first, end) / self._rules.max_chars_per_second
        cost = _PER_SECOND_TOO_FAST * max(0.0, reading - room) / 1000
        if room < self._shortest:
            cost += _TOO_SHORT + _PER_SECOND_TOO_SHORT * (self._shortest - room) / 1000
        return cost


def _ends_sentence(before: Piece, after: Piece) -> bool:
    if _TITLE_OR_INITIAL.fullmatch(before.text) or after.text[0].islower():
        return False
    return after.begins_word and bool(_SENTENCE_END.search(before.text))


def _break_cost(before: Piece, after: Piece) -> float:
    discount = _PAUSE_DISCOUNT * min(1.0, (after.start - before.end) / _CLEAR_PAUSE)
    discount += _SEGMENT_DISCOUNT * after.begins_segment
    return max(0.0, _grammar_cost(before, after) - discount)


def _grammar_cost(before: Piece, after: Piece) -> float:
    if not after.begins_word:
        return _INSIDE_WORD
    if _ends_sentence(before, after):
        return _AT_SENTENCE_END
    if _TITLE_OR_INITIAL.fullmatch(before.text):
        return _AFTER_FUNCTION_WORD
    last, words = bare(before.text), before.function_words
    binds = last in words.articles or last in words.conjunctions
    if _CLAUSE_END.search(before.text) or _SENTENCE_END.search(before.text):
        # A clause can end "stayed behind," but has only begun at "and,".
        return _AFTER_LEANING_WORD if binds else _AT_CLAUSE_END
    if binds or last in words.prepositions:
        return _AFTER_FUNCTION_WORD
    # Two capitals are most often one name.
    if last in words.leaning or (before.text[0].isupper() and after.text[0].isupper()):
        return _AFTER_LEANING_WORD
    following, words = bare(after.text), after.function_words
    if following in words.conjunctions:
        return _BEFORE_CONJUNCTION
    if following in words.prepositions:
        return _BEFORE_PREPOSITION
    if following in words.articles:
        return _BEFORE_ARTICLE
    return _AFTER_LEANING_WORD if last.isdigit() else _BETWEEN_WORDS
