"""The text of a window that is still being spoken, and the words of it that have settled."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from model_runtime.config import SAMPLE_RATE
from slotstream.gateway.replicas.client import ReplicaLost
from slotstream.gateway.replicas.lease import ReplicaLease
from slotstream.gateway.requests.request import Request
from slotstream.gateway.speech.adapter import ScoredTokens, SpeechAdapter, WindowResult
from slotstream.gateway.speech.segments import TimedWord, group_words
from slotstream.gateway.speech.transcriber import Channel, most_live_tokens
from slotstream.gateway.speech.windows import Endpointing, Prefix, Window
from slotstream_protos.internal.decoder_pb2 import SamplingParams

# After a pass that took longer than this many seconds, the next reads only the latest audio.
_SLOW_PASS = 0.25
# It gets at least this many seconds, and begins with this many settled words. Those absorb the
# error of a mark.
_LEAST_AUDIO, _OVERLAP_WORDS = 2.0, 3
_WORD_SECONDS = 0.3
# A word of less than this probability is committed only when this many have followed it.
_SURE, _WORDS_AFTER_DOUBT = 0.65, 5


@dataclass(frozen=True)
class _Mark:
    """About where a word begins: the last word of a pass was spoken as that pass's audio ended."""

    seconds: float = 0.0
    words: int = 0  # before it


class InterimText:
    """Decodes a growing window again and again, greedily.

    Words on which two passes agree are settled: later passes continue from them (LocalAgreement).
    With `committed`, only those are shown, and they stand whatever a later pass finds.
    Without it, a busy machine skips the audio of settled words, which the final pass reads afresh.
    """

    def __init__(
        self,
        request: Request,
        adapter: SpeechAdapter,
        channel: Channel,
        endpointing: Endpointing,
        committed: bool,
    ) -> None:
        self._request = request
        self._adapter = adapter
        self._channel = channel
        self._committed = committed
        # A word that was heard after this may yet go to the next window.
        self._settles_until = endpointing.earliest_cut if committed else endpointing.longest
        self.forget()

    def forget(self, language: str = "") -> None:
        self._settled = Prefix(language, [], [])
        self._latest: ScoredTokens = [], []  # begins with the settled tokens
        self._seconds = 0.0  # of the audio that gave the latest
        self._marks: list[_Mark] = []
        self._start = _Mark()  # of what a pass reads

    def text(self) -> ScoredTokens | None:
        """Returns what is to be shown, or None if what is on show should stay."""
        text = (self._settled.tokens, self._settled.logprobs) if self._committed else self._latest
        return text if text[0] else None

    def continued(self, window: Window) -> Window:
        """Returns the window with the words that its final text must begin with."""
        return replace(window, prefix=self._settled) if self._binding else window

    async def read(self, window: Window, wanted: Callable[[], bool]) -> None:
        began, skipped = time.monotonic(), round(self._start.seconds * SAMPLE_RATE)
        part = Window(window.samples[skipped:], window.offset + skipped) if skipped else window
        # The next pass, or the final one, makes up for one that was lost.
        with contextlib.suppress(ReplicaLost):
            async with self._request.lease(part.samples.data) as lease:
                if wanted():
                    await lease.encode()
                if wanted():
                    await self._decode(part, lease, window.seconds)
        if not self._committed and time.monotonic() - began > _SLOW_PASS:
            self._skip_settled()

    def revise(self, window: Window, results: Sequence[WindowResult]) -> None:
        """Takes a final pass, made at a pause, for the latest of its own."""
        if len(results) == 1 and results[0].segments:
            self._set_language(results[0].language)
            self._agree(results[0].text(), window.seconds)

    @property
    def _binding(self) -> bool:
        return self._committed and bool(self._settled.tokens)

    def _set_language(self, language: str) -> None:
        if language != self._settled.language and not self._binding:
            self.forget(language)

    def _skip_settled(self) -> None:
        settled = len(group_words(self._adapter.tokenizer, self._settled.tokens))
        for mark in self._marks:
            enough = self._seconds - mark.seconds >= _LEAST_AUDIO
            if enough and self._start.words < mark.words <= settled - _OVERLAP_WORDS:
                self._start = mark

    async def _decode(self, window: Window, lease: ReplicaLease, heard_until: float) -> None:
        adapter, options = self._adapter, self._adapter.options
        if not self._binding and not self._start.words:
            if (language := await self._channel.language.guess(window, lease)) is None:
                return
            self._set_language(language)
        settled = self._settled
        skipped = group_words(adapter.tokenizer, settled.tokens)[: self._start.words]
        first = sum(word.token_count for word in skipped)
        prefix = Prefix(settled.language, settled.tokens[first:], settled.logprobs[first:])
        prompt = adapter.prompt(settled.language, self._channel.context, timestamps=False)
        params = SamplingParams(
            max_new_tokens=most_live_tokens(options, window, prompt),
            suppressed=options.params.suppressed,
        )
        decoded = await adapter.decode(lease, prompt, params, prefix=prefix)
        if (
            decoded.stopped
            and not decoded.repeats
            and not (decoded.no_speech and not self._binding)
        ):
            tokens, logprobs = adapter.text_only(decoded.tokens, decoded.logprobs)
            text = settled.tokens[:first] + tokens, settled.logprobs[:first] + logprobs
            self._agree(text, heard_until)
        elif self._binding:
            self._latest = settled.tokens, settled.logprobs
        else:
            self.forget(settled.language)

    def _agree(self, text: ScoredTokens, seconds: float) -> None:
        (tokens, logprobs), tokenizer = text, self._adapter.tokenizer
        # The last word may be half of one, its punctuation is a guess, and the model must have
        # something left to say.
        words = group_words(tokenizer, tokens)[:-1]
        pairs = zip(group_words(tokenizer, self._latest[0]), words, strict=False)
        agreed = itertools.takewhile(lambda pair: _letters(pair[0]) == _letters(pair[1]), pairs)
        lengths = [word.token_count for _, word in agreed]
        count = _sure_tokens(lengths, logprobs, len(words)) if self._committed else sum(lengths)
        if self._seconds > self._settles_until:
            count = 0
        if tokens[: len(self._settled.tokens)] == self._settled.tokens:
            count = max(count, len(self._settled.tokens))
        self._settled = Prefix(self._settled.language, tokens[:count], logprobs[:count])
        self._latest, self._seconds = text, seconds
        self._marks.append(_Mark(max(0.0, seconds - _WORD_SECONDS), len(words)))
        if len(group_words(tokenizer, tokens[:count])) <= self._start.words:
            self._start = _Mark()


def _sure_tokens(lengths: list[int], logprobs: list[float], words: int) -> int:
    """Counts the tokens before the first word that is doubtful and has few words after it."""
    count = 0
    for index, length in enumerate(lengths):
        doubtful = sum(logprobs[count : count + length]) < math.log(_SURE)
        if doubtful and words - index < _WORDS_AFTER_DOUBT:
            break
        count += length
    return count


def _letters(word: TimedWord) -> str:
    return "".join(filter(str.isalnum, word.text)).casefold()
