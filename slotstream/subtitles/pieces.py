"""Cuts a segment into timed pieces that no line may split: words, or phrases in unspaced text."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise

import budoux

from slotstream.client.results import Segment
from slotstream.subtitles.grammar import FunctionWords

_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\ud800-\udfff]")
_KANA = re.compile("[\u3040-\u30ff]")
_HAN = re.compile("[\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]")
_THAI = re.compile("[\u0e00-\u0e7f]")
# Besides brackets and quotation marks, which Unicode knows: what a line may not begin or end with.
_NEVER_FIRST = frozenset(".,;:!?…%、。，．！？：；・ー々ゝゞっゃゅょッャュョァィゥェォๆฯะาำ")
_NEVER_LAST = frozenset("¿¡เแโใไ")
# After a wide stop, a dash between letters, and the marks that end Tibetan, Burmese and Khmer text.
_BREAKS_AFTER = re.compile(r"[、。，！？：；་།၊။។\u200b]|(?<=\w)—(?=\w)")


@dataclass(frozen=True)
class Piece:
    text: str
    width: int  # columns
    start: int  # milliseconds
    end: int
    spaced: bool  # A space lies before it, unless it begins a line.
    begins_word: bool  # False in the rest of a word that is wider than a line.
    begins_segment: bool
    function_words: FunctionWords
    begins_turn: bool = False  # Another channel has spoken since the piece before.


def plain(text: str) -> str:
    return " ".join(_CONTROL.sub("", text).split())


def columns(text: str) -> int:
    """Returns the width of text on a screen, where a Chinese character takes two columns."""
    return len(text) if text.isascii() else sum(map(_columns, text))


def cut_into_pieces(segment: Segment, width: int, function_words: FunctionWords) -> list[Piece]:
    """None is wider than `width`. They are timed by the words, or else by their share of text."""
    text = plain(segment.text)
    times = _letter_times(segment, text.replace(" ", ""))
    pieces: list[Piece] = []
    letter = 0
    for first, after in pairwise([0, *_breaks(text, segment.language), len(text)]):
        for number, (begin, end) in enumerate(_fitted(text, first, after, width)):
            if part := text[begin:end].strip():
                start, letter = times[letter][0], letter + _letters(part)
                piece = Piece(
                    part,
                    columns(part),
                    start,
                    times[letter - 1][1],
                    spaced=not pieces or " " in text[begin - 1 : begin + 1],
                    begins_word=number == 0,
                    begins_segment=not pieces,
                    function_words=function_words,
                )
                pieces.append(piece)
    return pieces


def _breaks(text: str, language: str) -> list[int]:
    """Returns the places before which a line may break."""
    places = {mark.end() for mark in _BREAKS_AFTER.finditer(text)}
    for run in re.finditer(r"\S+", text):
        places.add(run.start())
        if parser := _phrase_parser(run[0], text, language):
            ends = accumulate(map(len, parser.parse(run[0])))
            phrases = (run.start() + end for end in ends)
            places.update(at for at in phrases if not _inside_latin(text, at))
    return sorted(at for at in places if 0 < at < len(text) and _may_break(text, at))


def _phrase_parser(run: str, text: str, language: str) -> budoux.Parser | None:
    if _THAI.search(run):
        return _parser("thai")
    if not (_KANA.search(run) or _HAN.search(run)):
        return None
    if language == "ja" or _KANA.search(text):
        return _parser("japanese")
    # This old character set has only the simplified forms.
    simplified = all(character.encode("gb2312", "ignore") for character in _HAN.findall(run))
    return _parser("simplified_chinese" if simplified else "traditional_chinese")


@cache
def _parser(script: str) -> budoux.Parser:
    parser: budoux.Parser = getattr(budoux, f"load_default_{script}_parser")()
    return parser


def _inside_latin(text: str, at: int) -> bool:
    return text[at - 1 : at + 1].isascii()


def _may_break(text: str, at: int) -> bool:
    """Punctuation stays with its word, even across a space, as French sets "« Oui ! »"."""
    if text[at] == " ":
        return False
    spaced = text[at - 1] == " "
    before, after = text[at - 1 - spaced], text[at]
    if spaced:
        # Which way a quotation mark faces depends on the language, so only a lone one counts.
        lone_before = at == 2 or text[at - 3] == " "
        lone_after = not any(letter.isalnum() for letter in text[at : at + 2])
        return not ((lone_before and _opens(before)) or (lone_after and _closes(after)))
    return not (_opens(before) or _closes(after) or _joins(before, after))


def _opens(character: str) -> bool:
    return character in _NEVER_LAST or unicodedata.category(character) in ("Ps", "Pi")


def _closes(character: str) -> bool:
    return character in _NEVER_FIRST or unicodedata.category(character) in ("Pe", "Pf")


def _joins(before: str, after: str) -> bool:
    """Whether two characters are drawn as one."""
    return unicodedata.category(after)[0] == "M" or "\u200d" in (before, after)


def _fitted(text: str, first: int, after: int, width: int) -> Iterator[tuple[int, int]]:
    """Yields the span itself if it fits in a line, and otherwise its smallest parts."""
    if columns(text[first:after].rstrip()) <= width:
        yield first, after
        return
    places = [at for at in range(first + 1, after) if _may_break(text, at)]
    for begin, end in pairwise([first, *places, after]):
        fits = columns(text[begin:end].rstrip()) <= width
        wide = [] if fits else [at for at in range(begin + 1, end) if _columns(text[at])]
        yield from pairwise([begin, *wide, end])


def _letters(text: str) -> int:
    return len(text) - text.count(" ")


def _spans(segment: Segment, letters: str) -> list[tuple[float, float, int]]:
    """Returns the start, the end and the number of letters of each word.

    In edited text, all from the first change to the last is one span. So is text without words.
    """
    words = [plain(word.word).replace(" ", "") for word in segment.words]
    spans = [(w.start, w.end, len(each)) for w, each in zip(segment.words, words, strict=True)]
    if sum(map(len, words)) == len(letters):
        return spans
    first, after, begin, end = 0, len(words), 0, len(letters)
    while first < after and letters.startswith(words[first], begin):
        first, begin = first + 1, begin + len(words[first])
    while first < after and letters.endswith(words[after - 1], begin, end):
        after, end = after - 1, end - len(words[after - 1])
    if first < after:
        times = spans[first][0], spans[after - 1][1]
    else:  # Nothing was replaced, so what was added lies between its neighbours.
        left = spans[first - 1][1] if first else segment.start
        times = left, spans[after][0] if after < len(spans) else segment.end
    return [*spans[:first], (*times, end - begin), *spans[after:]]


def _letter_times(segment: Segment, letters: str) -> list[tuple[int, int]]:
    return [
        pair
        for start, end, count in _spans(segment, letters)
        if count
        for pair in pairwise(
            round(1000 * (start + (end - start) * index / count)) for index in range(count + 1)
        )
    ]


def _columns(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me", "Cf"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1
