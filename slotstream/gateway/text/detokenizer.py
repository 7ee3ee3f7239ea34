"""Turns tokens into text and deltas as they arrive, never cutting a character in two."""

import re
from collections.abc import Callable, Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from slotstream_protos.v1.events_pb2 import Retract, TextDelta

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_Send = Callable[[TextDelta | Retract], None]


class TextStream:
    """Detokenises one sequence incrementally."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._stream = DecodeStream(skip_special_tokens=True)
        self._tokens: list[int] = []
        self._logprobs: list[float] = []

    def add(self, tokens: Sequence[int], logprobs: Sequence[float]) -> TextDelta | None:
        """Returns whole characters. Tokens that leave one open wait for the next call."""
        text, whole = "", 0
        for token, logprob in zip(tokens, logprobs, strict=True):
            self._tokens.append(token)
            self._logprobs.append(logprob)
            if chunk := self._stream.step(self._tokenizer, token):
                text += chunk
                whole = len(self._tokens)
        if not whole:
            return None
        tokens, logprobs = self._tokens[:whole], self._logprobs[:whole]
        del self._tokens[:whole], self._logprobs[:whole]
        return TextDelta(text=text.replace(_BROKEN, ""), token_ids=tokens, logprobs=logprobs)


def encode_text(tokenizer: Tokenizer, text: str) -> list[int]:
    """Tokenises users' text, in which the tokenizer would find timestamps: they aren't special."""
    pieces = re.split(r"(?<=<)(?=\|)", text)
    return [t for piece in pieces for t in tokenizer.encode(piece, add_special_tokens=False).ids]


def decode_text(tokenizer: Tokenizer, tokens: Sequence[int]) -> str:
    """The text of finished tokens, without bytes that the model never made into a character."""
    text: str = tokenizer.decode(list(tokens), skip_special_tokens=True)
    return text.replace(_BROKEN, "")


def token_texts(tokenizer: Tokenizer, tokens: Sequence[int]) -> list[str]:
    """Returns each token's text. A character that takes several belongs to the last of them."""
    stream = DecodeStream(skip_special_tokens=True)
    return [(stream.step(tokenizer, token) or "").replace(_BROKEN, "") for token in tokens]


class TranscriptDraft:
    """Sends a window's provisional text as deltas. Unless `streamed`, only `show` changes it."""

    def __init__(self, tokenizer: Tokenizer, channel: int, send: _Send, *, streamed: bool) -> None:
        self._tokenizer = tokenizer
        self._channel = channel
        self._send = send
        self._streamed = streamed
        self.forget()

    def forget(self) -> None:
        """Starts on the next window, and leaves what was sent standing."""
        self._stream = TextStream(self._tokenizer)
        self._tokens: list[int] = []
        self._sent = False

    def add(self, tokens: Sequence[int], logprobs: Sequence[float]) -> None:
        if self._streamed:
            self._add(tokens, logprobs)

    def retract(self, reason: str) -> None:
        if self._streamed:
            self.withdraw(reason)

    def show(self, tokens: Sequence[int], logprobs: Sequence[float]) -> None:
        """Makes the text that stands equal to these tokens."""
        if list(tokens[: len(self._tokens)]) != self._tokens:
            self.withdraw("revised")
        shown = len(self._tokens)
        self._add(tokens[shown:], logprobs[shown:])

    def withdraw(self, reason: str) -> None:
        if self._sent:
            self._send(Retract(reason=reason, channel=self._channel))
        self.forget()

    def _add(self, tokens: Sequence[int], logprobs: Sequence[float]) -> None:
        self._tokens += tokens
        if delta := self._stream.add(tokens, logprobs):
            self._sent = True
            delta.channel = self._channel
            self._send(delta)
