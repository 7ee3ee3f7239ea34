"""One caption as its tokens arrive. Its deltas, joined, are exactly its segment's text."""

from tokenizers import Tokenizer

from slotstream.gateway.vision.options import Prompt
from slotstream.gateway.vision.spacing import Spacer
from slotstream_protos.internal.decoder_pb2 import DecodeResponse, Finish
from slotstream_protos.v1.events_pb2 import Segment, TextDelta


class Draft:
    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, window: int) -> None:
        self.prompt = prompt
        self.segment = Segment(id=window, window=window, temperature=prompt.params.temperature)
        self.finish: Finish | None = None
        self._tokenizer = tokenizer
        self._spacer = Spacer()
        # The prompt is given back as it was typed, which the tokenizer would not do.
        self._spacer.add(self._pieces(prompt.tokens))
        self._spacer.finish()
        self._unsent = prompt.text

    def add(self, response: DecodeResponse) -> TextDelta | None:
        segment = self.segment
        segment.tokens.extend(response.tokens)
        segment.logprobs.extend(response.logprobs)
        text = self._spacer.add(self._pieces(list(response.tokens)))
        if response.HasField("finish"):
            self.finish = response.finish
            text += self._spacer.finish()
            scored = len(segment.tokens) + response.finish.stopped
            segment.avg_logprob = response.finish.sum_logprob / max(scored, 1)
        elif not response.tokens:
            return None
        text, self._unsent = self._unsent + text, ""
        if not segment.text:
            text = text.lstrip()
        segment.text += text
        if not text and not response.tokens:
            return None
        return TextDelta(
            text=text, token_ids=response.tokens, logprobs=response.logprobs, window=segment.window
        )

    def _pieces(self, tokens: list[int]) -> list[str]:
        # One token decodes to its piece, "##" included, and a special token to nothing.
        pieces = (self._tokenizer.decode([token], skip_special_tokens=True) for token in tokens)
        return list(filter(None, pieces))
