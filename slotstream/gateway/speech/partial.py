"""Provisional text for a window that is still being spoken: one quick, greedy decoding."""

import contextlib
import itertools

from slotstream.gateway.replicas.client import ReplicaLost
from slotstream.gateway.replicas.lease import ReplicaLease
from slotstream.gateway.requests.request import Request
from slotstream.gateway.speech import fallback
from slotstream.gateway.speech.options import SpeechOptions
from slotstream.gateway.speech.transcriber import Channel
from slotstream.gateway.speech.windows import Window
from slotstream.gateway.speech.words import group_words
from slotstream_protos.internal.decoder_pb2 import SamplingParams

# Enough for fast speech in any script. It keeps a loop from holding up the next pass.
_TOKENS_PER_SECOND = 24


class PartialDecoder:
    """Text on which two passes agree prompts the next, which saves its steps and steadies it."""

    def __init__(self, request: Request, options: SpeechOptions, channel: Channel) -> None:
        self._request = request
        self._options = options
        self._channel = channel
        self._start(offset=0, language="")

    async def read(self, window: Window) -> tuple[list[int], list[float]] | None:
        """Text tokens and their log-probabilities. None: this pass gave nothing worth showing."""
        # The next pass, or the final one, makes up for one that was lost.
        with contextlib.suppress(ReplicaLost):
            async with self._request.lease(window.samples.tobytes(), reuse=False) as lease:
                await lease.encode()
                return await self._read(window, lease)
        return None

    def _start(self, offset: int, language: str) -> None:
        self._subject = (offset, language)
        self._tokens: list[int] = []
        self._logprobs: list[float] = []
        self._agreed = 0  # tokens

    async def _read(
        self, window: Window, lease: ReplicaLease
    ) -> tuple[list[int], list[float]] | None:
        options, spec = self._options, self._options.spec
        language = await self._channel.language.guess(window, lease)
        if self._subject != (window.offset, language):
            self._start(window.offset, language)
        prompt = options.prompts.context(self._channel.earlier)
        prompt += options.prompts.start(language, timestamps=False)
        tokens, logprobs = self._tokens[: self._agreed], self._logprobs[: self._agreed]
        room = min(
            spec.max_target_positions - len(prompt), round(_TOKENS_PER_SECOND * window.seconds)
        )
        if room <= len(tokens):
            return None
        params = SamplingParams(
            max_new_tokens=room - len(tokens), suppressed=options.params.suppressed
        )
        tokenizer = self._request.model.tokenizer
        new = await fallback.decode(lease, spec, tokenizer, prompt + tokens, params)
        thresholds = options.thresholds
        if not new.stopped or new.repeats(thresholds) or new.no_speech_prob > thresholds.no_speech:
            self._start(window.offset, language)
            return None
        new_tokens, new_logprobs = fallback.text_only(spec, new.tokens, new.logprobs)
        self._agree(tokens + new_tokens)
        self._tokens, self._logprobs = tokens + new_tokens, logprobs + new_logprobs
        return self._tokens, self._logprobs

    def _agree(self, tokens: list[int]) -> None:
        pairs = zip(self._tokens, tokens, strict=False)
        common = [old for old, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
        # The last word may be half of one, and the model must have something left to say.
        words = group_words(self._request.model.tokenizer, common)[:-1]
        self._agreed = sum(word.token_count for word in words)
