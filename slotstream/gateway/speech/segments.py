"""Fits segments to speech and its pauses. Times are seconds from the window's start."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from slotstream.gateway.speech.vad import Span
from slotstream.gateway.speech.windows import LONG_PAUSE
from slotstream.gateway.speech.words import TimedWord


@dataclass(frozen=True)
class TokenSegment:
    """A segment in the making. It holds text tokens only."""

    start: float
    end: float
    tokens: list[int]
    logprobs: list[float]
    closed: bool = True  # False: no timestamp follows its text, and `end` is the window's
    words: tuple[TimedWord, ...] = ()


def fit_to_speech(segment: TokenSegment, speech: Sequence[Span]) -> TokenSegment:
    """Takes silence off both ends of a segment."""
    heard = [span for span in speech if span.overlap(segment.start, segment.end) > 0]
    if not heard:
        return segment
    return replace(
        segment, start=max(segment.start, heard[0].start), end=min(segment.end, heard[-1].end)
    )


def long_pauses(speech: Sequence[Span]) -> list[Span]:
    pauses = (Span(before.end, after.start) for before, after in itertools.pairwise(speech))
    return [pause for pause in pauses if pause.end - pause.start >= LONG_PAUSE]


def split_at_pauses(
    segment: TokenSegment, words: Sequence[TimedWord], pauses: Sequence[Span]
) -> list[TokenSegment]:
    """Gives a segment its words and their times, and splits it where a pause lies between two."""

    def pauses_before(word: TimedWord) -> int:
        return sum(pause.start + pause.end < word.start + word.end for pause in pauses)

    segments, first = [], 0
    for _, group in itertools.groupby(words, pauses_before):
        part = tuple(group)
        last = first + sum(word.token_count for word in part)
        tokens, logprobs = segment.tokens[first:last], segment.logprobs[first:last]
        segments.append(TokenSegment(part[0].start, part[-1].end, tokens, logprobs, words=part))
        first = last
    return segments
