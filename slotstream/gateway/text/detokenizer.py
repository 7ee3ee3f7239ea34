"""Turns tokens into text as they arrive: whole characters, and word pieces as a person writes."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_BROKEN = "\N{REPLACEMENT CHARACTER}"


@dataclass(frozen=True)
class Piece:
    """Whole characters, with the tokens that spell them."""

    text: str
    tokens: list[int]
    logprobs: list[float]


class TextStream:
    """The text of one sequence."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._stream = DecodeStream(skip_special_tokens=True)
        self._tokens: list[int] = []
        self._logprobs: list[float] = []

    def add(self, tokens: Sequence[int], logprobs: Sequence[float]) -> Piece | None:
        """What these tokens complete. Tokens that leave a character open wait for the next call."""
        text, whole = "", 0
        for token, logprob in zip(tokens, logprobs, strict=True):
            self._tokens.append(token)
            self._logprobs.append(logprob)
            if chunk := self._stream.step(self._tokenizer, token):
                text += chunk
                whole = len(self._tokens)
        if not whole:
            return None
        piece = Piece(text.replace(_BROKEN, ""), self._tokens[:whole], self._logprobs[:whole])
        del self._tokens[:whole], self._logprobs[:whole]
        return piece


def encode_text(tokenizer: Tokenizer, text: str) -> list[int]:
    """Users' text. Timestamps are not marked as special, so the tokenizer would find them in it."""
    pieces = re.split(r"(?<=<)(?=\|)", text)
    return [t for piece in pieces for t in tokenizer.encode(piece, add_special_tokens=False).ids]


def decode_text(tokenizer: Tokenizer, tokens: Sequence[int]) -> str:
    """The text of finished tokens, without bytes that the model never made into a character."""
    text: str = tokenizer.decode(list(tokens), skip_special_tokens=True)
    return text.replace(_BROKEN, "")


_JOIN_LEFT = frozenset(".,!?;:%)]}-/_@°’”")
_JOIN_RIGHT = frozenset("([{$€£#-/_@‘’“")
_AFTER_APOSTROPHE = frozenset({"s", "t", "d", "m", "re", "ve", "ll", "clock"})
# After any other word that ends in s, a lone apostrophe is taken for a possessive.
_BEFORE_QUOTATION = frozenset({"says", "reads", "spells", "states", "words", "letters", "is", "as"})


class Spacer:
    """Text that it has given never changes, so its parts can be streamed."""

    def __init__(self) -> None:
        self._earlier = self._last = ""  # the two latest words or marks
        self._joins_next = True
        self._open_quotes: set[str] = set()
        self._apostrophe_waits = False

    def add(self, pieces: Iterable[str]) -> str:
        return "".join(map(self._add, pieces))

    def finish(self) -> str:
        return self._settle_apostrophe("")

    def _add(self, piece: str) -> str:
        text = self._settle_apostrophe(piece)
        if piece == "'":  # Only the next piece tells what it is.
            self._apostrophe_waits = True
            return text
        if piece == '"':
            return text + self._quote(piece)
        if piece.startswith("##"):
            self._last += piece[2:]
            self._joins_next = False
            return text + piece[2:]
        joins = piece in _JOIN_LEFT or self._continues_figure(piece)
        return text + self._write(piece, left=joins, right=piece in _JOIN_RIGHT)

    def _settle_apostrophe(self, following: str) -> str:
        if not self._apostrophe_waits:
            return ""
        self._apostrophe_waits = False
        if following in _AFTER_APOSTROPHE:
            return self._write("'", left=True, right=True)
        plural = self._last.endswith("s") and self._last not in _BEFORE_QUOTATION
        if "'" not in self._open_quotes and plural:
            return self._write("'", left=True, right=False)
        return self._quote("'")

    def _quote(self, mark: str) -> str:
        self._open_quotes ^= {mark}
        opens = mark in self._open_quotes
        return self._write(mark, left=not opens, right=opens)

    def _continues_figure(self, piece: str) -> bool:
        """As in 3.5, 10:30, 1,000 and u.s."""
        if self._earlier[-1:].isdigit() and piece[0].isdigit():
            return self._last in (".", ":") or (self._last == "," and len(piece) == 3)
        initials = self._earlier + piece
        return self._last == "." and len(initials) == 2 and initials.isalpha()

    def _write(self, piece: str, *, left: bool, right: bool) -> str:
        text = piece if left or self._joins_next else " " + piece
        self._earlier, self._last, self._joins_next = self._last, piece, right
        return text
