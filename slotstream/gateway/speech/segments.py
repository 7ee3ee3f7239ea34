"""Groups tokens into words and segments, and times them, in seconds from the window's start."""

import itertools
import re
import statistics
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tokenizers import Tokenizer

from slotstream.gateway.speech.vad import Span
from slotstream.gateway.speech.windows import LONG_PAUSE
from slotstream.gateway.text.detokenizer import TextStream

# Scripts without spaces: Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han.
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]"
)
# A shorter silence may be part of a word.
_PAUSE = 0.3


@dataclass(frozen=True)
class TimedWord:
    text: str  # with its leading space and its punctuation
    token_count: int
    start: float = 0.0
    end: float = 0.0
    probability: float = 0.0
    unspoken: int = 0  # tokens of the punctuation at its end, which take up the pause after it


def group_words(tokenizer: Tokenizer, tokens: Sequence[int]) -> list[TimedWord]:
    """Every token is in one word. Where a script has no spaces, a word is a token's characters."""
    stream = TextStream(tokenizer)
    words: list[TimedWord] = []
    for token in tokens:
        if not (piece := stream.add([token], [0.0])):
            continue
        if words and _continues(words[-1].text, piece.text):
            last = words.pop()
            closing = _is_spoken(last.text) and not _is_spoken(piece.text)
            unspoken = last.unspoken + len(piece.token_ids) if closing else 0
            count = last.token_count + len(piece.token_ids)
            words.append(TimedWord(last.text + piece.text, count, unspoken=unspoken))
        else:
            words.append(TimedWord(piece.text, len(piece.token_ids)))
    if broken := len(tokens) - sum(word.token_count for word in words):
        last = words.pop() if words else TimedWord("", 0)
        words.append(TimedWord(last.text, last.token_count + broken))
    return words


def _continues(word: str, piece: str) -> bool:
    if not _is_spoken(word):
        return True
    if not _is_spoken(piece):
        return not _opens(piece)
    if piece[0].isspace():
        return False
    if unicodedata.category(piece[0]).startswith("M"):  # a vowel sign or an accent
        return True
    return not (_UNSPACED.search(word) or _UNSPACED.search(piece))


def _is_spoken(text: str) -> bool:
    return any(unicodedata.category(character)[0] in "LN" for character in text)


def _opens(mark: str) -> bool:
    """Whether punctuation belongs to the word after it. French puts a space before "?" and "»"."""
    if not mark.strip():
        return bool(mark)
    first = mark.strip()[0]
    if first in "¿¡" or unicodedata.category(first) == "Ps":
        return True
    return mark[0].isspace() and first not in ".,;:!?…%»”)"


def time_words(
    words: Sequence[TimedWord], times: Sequence[float], probabilities: Sequence[float]
) -> list[TimedWord]:
    """`times` holds the start of each token, and last the end of the text."""
    timed, first = [], 0
    for word in words:
        last = first + word.token_count - word.unspoken
        probability = statistics.fmean(probabilities[first:last])
        timed.append(replace(word, start=times[first], end=times[last], probability=probability))
        first += word.token_count
    return timed


def tighten(words: Sequence[TimedWord], speech: Sequence[Span]) -> list[TimedWord]:
    """Trims words to the speech, since alignment gives every pause to some word."""
    spoken = phrases(speech, _PAUSE)
    tight: list[TimedWord] = []
    for word in words:
        touched = [phrase for phrase in spoken if phrase.overlap(word.start, word.end) > 0]
        if touched:
            phrase = _spoken_in(word, tight[-1] if tight else None, touched)
            word = replace(word, start=max(word.start, phrase.start), end=min(word.end, phrase.end))
        tight.append(word)
    return tight


def _spoken_in(word: TimedWord, before: TimedWord | None, touched: Sequence[Span]) -> Span:
    # People pause at punctuation, which says more than a tenth of a second of overlap does.
    ends_clause = not _is_spoken(word.text[-1:])
    starts_clause = before is None or not _is_spoken(before.text[-1:])
    if ends_clause != starts_clause:
        return touched[0] if ends_clause else touched[-1]
    return max(touched, key=lambda phrase: phrase.overlap(word.start, word.end))


def phrases(speech: Sequence[Span], pause: float) -> list[Span]:
    """Joins the spans that lie less than `pause` apart."""
    joined: list[Span] = []
    for span in speech:
        if joined and span.start - joined[-1].end < pause:
            joined[-1] = Span(joined[-1].start, span.end)
        else:
            joined.append(span)
    return joined


@dataclass(frozen=True)
class TokenSegment:
    """A timed run of text tokens, before it becomes a Segment event."""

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
    start, end = max(segment.start, heard[0].start), min(segment.end, heard[-1].end)
    return replace(segment, start=start, end=end)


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
