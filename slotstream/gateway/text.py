"""Turns tokens into text as they arrive, never cutting a character in two."""

import re
from collections.abc import Sequence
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
