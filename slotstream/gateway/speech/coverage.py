"""Finds the speech in a window that its text does not account for. Times are the window's.

Whisper stretches a segment's timestamps over what it skips, so those alone show little. Alignment
shows more: some word then lasts for seconds. It costs a pass, and is kept for suspect windows.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from slotstream.gateway.speech.segments import TimedWord, phrases
from slotstream.gateway.speech.vad import Span

# Seconds of speech without text that may be a word or two, rather than a breath or a time's error.
LEAST_MISSING = 0.8
# Letters for each second of speech. Read English has about 13, and few speakers stay under this.
_SLOW_SPEECH = 9.5
# A word may take this many seconds, and this many more for each letter.
_WORD_SECONDS, _LETTER_SECONDS = 0.5, 0.13
# Within a phrase that has text too, this much must be without.
_LEAST_WITHIN_PHRASE = 1.2
_PHRASE_PAUSE = 0.2
# Another language begins after a pause of this length, and needs this much speech to be told.
_TURN_PAUSE, _LEAST_TO_DETECT = 0.45, 1.5
# Text may be of another language if its mean log-probability is under the second figure, where the
# window's language has a probability under the first.
_FOREIGN = ((1.0, -1.2), (0.97, -0.55))
# Under this probability, the weakest text is in doubt however good it is.
_UNSURE_OF_LANGUAGE = 0.8


class TimedText(NamedTuple):
    span: Span
    text: str
    logprob: float  # the mean


def letters(text: str) -> int:
    """Measures text by about how long it takes to say, in Latin letters."""
    return sum(4 if c.isdigit() else 3 if c >= "\u1100" else 1 for c in text if c.isalnum())


def seconds_in(speech: Iterable[Span], stretch: Span) -> float:
    return sum(max(0.0, span.overlap(*stretch)) for span in speech)


def looks_incomplete(speech: Sequence[Span], segments: Sequence[TimedText]) -> bool:
    """True if speech lies between the segments, or one has little text for its speech."""
    if max(_holes(speech, Span(0, math.inf), [each.span for each in segments])) >= LEAST_MISSING:
        return True
    spare = (seconds_in(speech, each.span) - letters(each.text) / _SLOW_SPEECH for each in segments)
    return any(seconds >= LEAST_MISSING / 2 for seconds in spare)


def missing_speech(speech: Sequence[Span], words: Sequence[TimedWord]) -> list[Span]:
    """Returns each run of phrases that the aligned words leave without text."""
    written = []
    for word in words:
        longest = _WORD_SECONDS + _LETTER_SECONDS * letters(word.text)
        if seconds_in(speech, Span(word.start, word.end)) <= longest:
            written.append(Span(word.start, word.end))

    def lacks_text(phrase: Span) -> bool:
        holes = _holes(speech, phrase, written)
        return sum(holes) > seconds_in(speech, phrase) / 2 or max(holes) >= _LEAST_WITHIN_PHRASE

    runs = _runs(phrases(speech, _PHRASE_PAUSE), lacks_text)
    return [run for run in runs if seconds_in(speech, run) >= LEAST_MISSING]


def weak_text(segments: Sequence[TimedText], language_probability: float) -> list[Span]:
    """Returns where the text may be of speech in another language than the window's."""
    bounds = [logprob for under, logprob in _FOREIGN if language_probability < under]
    if segments and language_probability < _UNSURE_OF_LANGUAGE:
        bounds.append(min(segment.logprob for segment in segments))
    return [each.span for each in segments if each.logprob <= max(bounds, default=-math.inf)]


def foreign_speech(
    speech: Sequence[Span], weak: Sequence[Span], language_probability: float
) -> list[Span]:
    """Returns the stretches of a window, between pauses, that are worth detecting by themselves."""
    if len(turns := phrases(speech, _TURN_PAUSE)) < 2:
        return []
    runs = _runs(turns, lambda turn: seconds_in(weak, turn) > (turn.end - turn.start) / 2)
    if runs == [whole(speech)]:
        runs = list(halves(speech)) if language_probability < _UNSURE_OF_LANGUAGE else []
    return [run for run in runs if seconds_in(speech, run) >= _LEAST_TO_DETECT]


def whole(speech: Sequence[Span]) -> Span:
    return Span(speech[0].start, speech[-1].end)


def halves(speech: Sequence[Span]) -> tuple[Span, ...]:
    """Returns the speech on each side of its longest pause, or nothing if it is one phrase."""
    pairs = list(itertools.pairwise(phrases(speech, _PHRASE_PAUSE)))
    if not pairs:
        return ()
    before, after = max(pairs, key=lambda pair: pair[1].start - pair[0].end)
    return Span(speech[0].start, before.end), Span(after.start, speech[-1].end)


def _holes(speech: Sequence[Span], within: Span, written: Sequence[Span]) -> list[float]:
    """Returns the seconds of speech in each gap that the written spans leave."""
    inside = [span for span in written if span.overlap(*within) > 0]
    starts, ends = (
        [within.start, *(s.end for s in inside)],
        [*(s.start for s in inside), within.end],
    )
    return [seconds_in(speech, Span(*gap)) for gap in zip(starts, ends, strict=True)]


def _runs(spans: Sequence[Span], chosen: Callable[[Span], bool]) -> list[Span]:
    return [whole(list(run)) for taken, run in itertools.groupby(spans, chosen) if taken]
