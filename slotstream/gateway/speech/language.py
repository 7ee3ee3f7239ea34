"""Detects the language of a channel from its speech."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

from slotstream.gateway.replicas.lease import ReplicaLease
from slotstream.gateway.speech.adapter import SpeechAdapter
from slotstream.gateway.speech.windows import Window, measured
from slotstream_protos.internal.decoder_pb2 import SamplingParams

# A cough or a greeting must not decide for a whole recording. Detection goes on until one
# language has this many seconds of speech, each weighted by the model's confidence.
_SETTLED = 6.0
# What a window counts for if the VAD hears no speech in it, as in singing.
_MIN_VOTE = 0.1
# What all earlier turns count for, where a turn may bring another language: more than one word.
_EARLIER_TURNS = 0.6


@dataclass(frozen=True)
class Guess:
    language: str
    probability: float
    weight: float


class Language:
    """The language that was given, or else the best guess so far."""

    def __init__(self, adapter: SpeechAdapter) -> None:
        self._adapter = adapter
        self._options = adapter.options
        self._guesses: dict[int, Guess] = {}  # by offset, so that no window counts twice

    @property
    def settled(self) -> bool:
        best = self.best()
        return self._options.language is not None or (best is not None and best.weight >= _SETTLED)

    @property
    def current(self) -> str:
        """Empty until there has been a guess."""
        best = self.best()
        return self._options.language or (best.language if best else "")

    def best(self) -> Guess | None:
        weights: dict[str, float] = defaultdict(float)
        for guess in self._guesses.values():
            weights[guess.language] += guess.weight
        if not weights:
            return None
        language, weight = max(weights.items(), key=lambda item: item[1])
        probability = max(g.probability for g in self._guesses.values() if g.language == language)
        return Guess(language, probability, weight)

    async def of(self, window: Window, lease: ReplicaLease) -> str:
        """Returns the language to transcribe a window in, after recording its vote."""
        if not self.settled:
            self._guesses[window.offset] = await self._detect(window, lease)
        return self.current

    async def guess(self, window: Window, lease: ReplicaLease) -> str:
        """Detects the language of an unfinished live window without recording its vote."""
        if self.settled:
            return self.current
        guess, best = await self._detect(window, lease), self.best()
        return best.language if best and best.weight > guess.weight else guess.language

    def forget(self, window: Window) -> None:
        """Drops the vote of a window that turned out to hold no speech."""
        if not self.settled:
            self._guesses.pop(window.offset, None)

    def end_turn(self) -> None:
        """A caller who lists languages expects several, so the next turn is judged anew."""
        listed = len(self._options.candidates) < len(self._options.spec.languages)
        if listed and (best := self.best()):
            self._guesses = {-1: replace(best, weight=min(best.weight, _EARLIER_TURNS))}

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
