"""A window's provisional text, sent as deltas and retractions."""

from collections.abc import Callable, Sequence

from tokenizers import Tokenizer

from slotstream.gateway.text.detokenizer import TextStream
from slotstream_protos.v1.events_pb2 import Retract, TextDelta


class TranscriptDraft:
    """Takes text tokens. Unless it is `streamed`, it changes only when `show` is called."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        channel: int,
        send: Callable[[TextDelta | Retract], None],
        *,
        streamed: bool,
    ) -> None:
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
            self._retract(reason)

    def show(self, tokens: Sequence[int], logprobs: Sequence[float]) -> None:
        """Makes the text that stands equal to these tokens."""
        if list(tokens[: len(self._tokens)]) != self._tokens:
            self._retract("revised")
        shown = len(self._tokens)
        self._add(tokens[shown:], logprobs[shown:])

    def _add(self, tokens: Sequence[int], logprobs: Sequence[float]) -> None:
        self._tokens += tokens
        if piece := self._stream.add(tokens, logprobs):
            self._sent = True
            self._send(
                TextDelta(
                    text=piece.text,
                    token_ids=piece.tokens,
                    logprobs=piece.logprobs,
                    channel=self._channel,
                )
            )

    def _retract(self, reason: str) -> None:
        if self._sent:
            self._send(Retract(reason=reason, channel=self._channel))
        self.forget()
