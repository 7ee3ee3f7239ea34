"""Splits a window's tokens at their timestamps. Times are seconds from the window's start."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from model_runtime.families.whisper import SECONDS_PER_POSITION, WhisperSpec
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


def split_at_timestamps(
    spec: WhisperSpec, tokens: Sequence[int], logprobs: Sequence[float], seconds: float
) -> list[TokenSegment]:
    """Times are the model's own, and may lie past the window's `seconds`."""
    cues = []
    start = 0.0
    text: list[int] = []
    scores: list[float] = []
    for token, logprob in zip(tokens, logprobs, strict=True):
        if token < spec.eos_token_id:
            text.append(token)
            scores.append(logprob)
        elif token >= spec.timestamps.first:
            time = max(start, (token - spec.timestamps.first) * SECONDS_PER_POSITION)
            if text:
                cues.append(TokenSegment(start, time, text, scores))
            start, text, scores = time, [], []
    if text:
        cues.append(TokenSegment(start, max(start, seconds), text, scores, closed=False))
    return cues


def fit_to_window(cues: Sequence[TokenSegment], seconds: float) -> list[TokenSegment]:
    """The model's clock can run fast. Text that it puts past the end joins the cue before."""
    fitted: list[TokenSegment] = []
    for cue in cues:
        if cue.start < seconds:
            fitted.append(replace(cue, end=min(cue.end, seconds)))
        elif fitted:
            last = fitted[-1]
            tokens, logprobs = last.tokens + cue.tokens, last.logprobs + cue.logprobs
            fitted[-1] = TokenSegment(last.start, seconds, tokens, logprobs)
        else:
            fitted.append(replace(cue, start=0.0, end=seconds))
    return fitted


def fit_to_speech(cue: TokenSegment, speech: Sequence[Span]) -> TokenSegment:
    """Takes silence off both ends of a cue."""
    heard = [span for span in speech if span.overlap(cue.start, cue.end) > 0]
    if not heard:
        return cue
    return replace(cue, start=max(cue.start, heard[0].start), end=min(cue.end, heard[-1].end))


def long_pauses(speech: Sequence[Span]) -> list[Span]:
    pauses = (Span(before.end, after.start) for before, after in itertools.pairwise(speech))
    return [pause for pause in pauses if pause.end - pause.start >= LONG_PAUSE]


def split_at_pauses(
    cue: TokenSegment, words: Sequence[TimedWord], pauses: Sequence[Span]
) -> list[TokenSegment]:
    """Gives a cue its words and their times, and splits it where a pause lies between two."""

    def pauses_before(word: TimedWord) -> int:
        return sum(pause.start + pause.end < word.start + word.end for pause in pauses)

    cues, first = [], 0
    for _, group in itertools.groupby(words, pauses_before):
        part = tuple(group)
        last = first + sum(word.token_count for word in part)
        tokens, logprobs = cue.tokens[first:last], cue.logprobs[first:last]
        cues.append(TokenSegment(part[0].start, part[-1].end, tokens, logprobs, words=part))
        first = last
    return cues
