"""Detects the language of each window, and follows a channel from one language to another."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

from slotstream.gateway.replicas.lease import ReplicaLease
from slotstream.gateway.speech.adapter import SpeechAdapter
from slotstream.gateway.speech.windows import Window, measured
from slotstream_protos.internal.decoder_pb2 import SamplingParams

# A cough or a greeting must not decide for a recording. Its language is settled once it has this
# many seconds of speech, each weighted by the model's confidence.
_SETTLED = 6.0
# What a window counts for if the VAD hears no speech in it, as in singing.
_MIN_VOTE = 0.1
# The probability, and the seconds of speech, that change the language: more than a name takes.
_TO_A_NEW_LANGUAGE = 0.8, 2.0
# The same for a language that the request lists, or that has been spoken already.
_TO_AN_EXPECTED_LANGUAGE = 0.5, 1.2
_REMEMBERED_WINDOWS = 256  # Earlier ones are summed by language: live audio may last for days.


@dataclass(frozen=True)
class Guess:
    language: str
    probability: float
    weight: float


class Language:
    """The language that was given, or else those that have been heard."""

    def __init__(self, adapter: SpeechAdapter) -> None:
        self._adapter = adapter
        self._options = adapter.options
        # By offset, so that no window counts twice: what was heard, and what it was written in.
        self._heard: dict[int, Guess] = {}
        self._written: dict[int, str] = {}

    @property
    def settled(self) -> bool:
        best = self.best()
        return self._options.language is not None or (best is not None and best.weight >= _SETTLED)

    def best(self) -> Guess | None:
        """The language that has been spoken most."""
        if not (weights := self._weights()):
            return None
        language, weight = max(weights.items(), key=lambda item: item[1])
        probability = max(g.probability for g in self._heard.values() if g.language == language)
        return Guess(language, probability, weight)

    async def of(self, window: Window, lease: ReplicaLease) -> Guess:
        """Returns the language to write a window in, with the probability that it is the one."""
        if self._options.language:
            return Guess(self._options.language, 1.0, 0.0)
        heard = await self._detect(window, lease)
        language = self._choose(window, heard)
        if not window.alone:  # A second look may yet be thrown away.
            self._note(window, heard, language)
        return (
            heard
            if language == heard.language
            else replace(heard, language=language, probability=0)
        )

    async def guess(self, window: Window, lease: ReplicaLease) -> str | None:
        """The same for an unfinished live window, which leaves no trace. None: too early to say."""
        if self._options.language:
            return self._options.language
        heard = await self._detect(window, lease)
        language = self._choose(window, heard)
        probability, seconds = self._bar(heard.language)
        may_change = heard.probability >= probability and window.seconds < 2 * seconds
        return None if language != heard.language and may_change else language

    def accept(self, window: Window, language: str, probability: float) -> None:
        """Counts a second look that has given final text."""
        if not self._options.language:
            weight = probability * window.seconds
            self._note(window, Guess(language, probability, weight), language)

    def forget(self, window: Window) -> None:
        """Drops the vote of a window that turned out to hold no speech, or is cut anew."""
        self._heard.pop(window.offset, None)
        self._written.pop(window.offset, None)

    def _note(self, window: Window, heard: Guess, written: str) -> None:
        self._heard[window.offset], self._written[window.offset] = heard, written
        if len(self._written) > _REMEMBERED_WINDOWS:
            del self._written[oldest := min(self._written)]
            old = self._heard.pop(oldest)
            key = -1 - self._options.spec.languages[old.language]  # No window has that offset.
            sum_ = self._heard.get(key, Guess(old.language, 0.0, 0.0))
            probability = max(sum_.probability, old.probability)
            self._heard[key] = Guess(old.language, probability, sum_.weight + old.weight)

    def _choose(self, window: Window, heard: Guess) -> str:
        probability, seconds = self._bar(heard.language)
        if heard.probability >= probability and heard.weight >= heard.probability * seconds:
            return heard.language
        if window.usual_language:
            return window.usual_language
        earlier = [offset for offset in self._written if offset < window.offset]
        if earlier and (self.settled or self._lists_languages):
            return self._written[max(earlier)]
        weights = self._weights(but=window.offset)
        weights[heard.language] += heard.weight
        return max(weights, key=weights.__getitem__)

    @property
    def _lists_languages(self) -> bool:
        return len(self._options.candidates) < len(self._options.spec.languages)

    def _bar(self, language: str) -> tuple[float, float]:
        expected = self._lists_languages or self._weights()[language] >= _SETTLED / 2
        return _TO_AN_EXPECTED_LANGUAGE if expected else _TO_A_NEW_LANGUAGE

    def _weights(self, but: int | None = None) -> dict[str, float]:
        weights: dict[str, float] = defaultdict(float)
        for offset, guess in self._heard.items():
            if offset != but:
                weights[guess.language] += guess.weight
        return weights

    async def _detect(self, window: Window, lease: ReplicaLease) -> Guess:
        codes = {self._options.spec.languages[code]: code for code in self._options.candidates}
        params = SamplingParams(max_new_tokens=1, allowed_tokens=codes)
        answer = [part async for part in lease.decode(self._adapter.language_prompt(), params)]
        (token,) = (token for response in answer for token in response.tokens)
        (logprob,) = (logprob for response in answer for logprob in response.logprobs)
        probability = min(1.0, math.exp(logprob))
        # The model names a language for noise too, and is often sure of it.
        if not self._options.vad:
            window = await measured(window)
        seconds = window.seconds if window.speech is None else window.speech_after(0.0)
        return Guess(codes[token], probability, probability * max(seconds, _MIN_VOTE))
