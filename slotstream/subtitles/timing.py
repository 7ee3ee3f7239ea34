"""Puts one channel's cues on the clock, as its segments arrive. Times are in milliseconds."""

import math
from dataclasses import dataclass, replace

from slotstream.client.results import Segment
from slotstream.subtitles.cuts import LONG_PAUSE, CueText, choose_cues
from slotstream.subtitles.grammar import WrittenLanguage
from slotstream.subtitles.pieces import Piece, columns, cut_into_pieces, plain
from slotstream.subtitles.rules import SubtitleRules

# How long before its first word a cue may appear, if it would otherwise be too short.
LEAD = 500
# A shorter blank between two cues is seen as a flicker, so the first stays until the least gap.
_FLICKER = 500
# Further words seldom move a cut that lies this many cues back.
_OPEN_CUES = 2
_WIDE_STOPS = tuple("、。，！？：；」』）")


@dataclass(frozen=True)
class Cue:
    """What is on the screen at one time."""

    start: int
    end: int
    lines: list[str]
    earliest_end: int  # It may end here, to make way for another channel.


class CueTrack:
    def __init__(self, rules: SubtitleRules, label: str) -> None:
        self._rules = rules
        self._label = label
        # A label that would take over half of the first line stands above it.
        self._inline = bool(label) and columns(label) + 2 <= rules.max_line_width / 2
        self._indent = columns(label) + 1 if self._inline else 0
        self._language = WrittenLanguage()
        self._pieces: list[Piece] = []  # not yet in a cue
        self._free_from = 0  # No further cue starts before this.
        self.spoken_until = 0

    @property
    def held_from(self) -> float:
        """When the first word that is not yet in a cue is spoken."""
        return self._pieces[0].start if self._pieces else math.inf

    def add(self, segment: Segment, *, begins_turn: bool) -> None:
        words = self._language.function_words(plain(segment.text), segment.language)
        for piece in cut_into_pieces(segment, self._rules.max_line_width - self._indent, words):
            before = self._pieces[-1] if self._pieces else None
            if before and piece.begins_segment:
                spaced = not before.text.endswith(_WIDE_STOPS)
                piece = replace(piece, spaced=spaced, begins_turn=begins_turn)
            # Where times run backwards, the order of the words decides.
            start = max(piece.start, before.start if before else 0)
            self.spoken_until = max(start, piece.end)
            self._pieces.append(replace(piece, start=start, end=self.spoken_until))

    def take_settled(self) -> list[Cue]:
        """Returns the cues that further words would not change."""
        texts = choose_cues(self._pieces, self._rules, self._indent)
        count = max(0, len(texts) - _OPEN_CUES)
        for later in range(count + 1, len(texts)):
            if texts[later].start - texts[later - 1].end >= LONG_PAUSE:
                count = later
        return [self._place(texts[at], texts[at + 1].start) for at in range(count)]

    def take_all(self, quiet_for: float) -> list[Cue]:
        """`quiet_for` is how long after the last word no other is expected."""
        texts = choose_cues(self._pieces, self._rules, self._indent)
        cues = [self._place(text, texts[at].start) for at, text in enumerate(texts[:-1], 1)]
        if texts:
            cues.append(self._place(texts[-1], texts[-1].end + quiet_for, followed=False))
        return cues

    def _place(self, text: CueText, next_start: float, *, followed: bool = True) -> Cue:
        """The limits on duration and gaps always hold: words that come too fast are shown late."""
        rules = self._rules
        del self._pieces[: text.pieces]
        latest_end = next_start - rules.gap
        start = text.start
        if followed:
            start = round(max(start - LEAD, min(start, latest_end - rules.shortest)))
        start = max(start, self._free_from)
        end: float = max(text.end, start + rules.reading_time(columns(" ".join(text.lines))))
        end = max(end, start + rules.shortest)
        if end > latest_end or (followed and next_start - end < _FLICKER):
            end = latest_end
        end = round(min(max(end, start + rules.shortest), start + rules.longest))
        self._free_from = end + rules.gap
        earliest_end = max(start + rules.shortest, min(end, text.end - rules.gap))
        return Cue(start, end, self._labelled(text.lines), earliest_end)

    def _labelled(self, lines: list[str]) -> list[str]:
        if self._inline:
            return [f"{self._label} {lines[0]}", *lines[1:]]
        return [self._label, *lines] if self._label else lines
