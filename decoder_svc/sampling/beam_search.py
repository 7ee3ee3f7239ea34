"""Turns the sampler's outputs into sequences: a single one, or a beam search. No torch."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from decoder_svc.rows import SamplerOutput
from model_runtime.config import InvalidInput

_NOTHING_LEFT = "the options leave no usable token: they ban them all"


def common_length(*sequences: Sequence[int]) -> int:
    """How many tokens they all begin with."""
    differ = (i for i, tokens in enumerate(zip(*sequences, strict=False)) if len(set(tokens)) > 1)
    return next(differ, min(map(len, sequences)))


@dataclass(frozen=True)
class Beam:
    slot: int  # the self slot that holds all but its last token
    tokens: tuple[int, ...] = ()
    # Normalised after the logits processors, which is the scale of Whisper's thresholds.
    logprobs: tuple[float, ...] = ()
    # What ranks it. As in transformers, the share that those processors removed counts as a loss.
    score: float = 0.0

    def then(self, token: int, logprob: float, score: float, slot: int) -> "Beam":
        tokens, logprobs = (*self.tokens, token), (*self.logprobs, logprob)
        return Beam(slot, tokens, logprobs, self.score + score)


class _Candidate(NamedTuple):
    parent: Beam
    token: int
    logprob: float
    score: float


class SingleSearch:
    """Follows the token that the step chose."""

    def __init__(self, slot: int, eos_token_id: int, limit: int) -> None:
        self.live = [Beam(slot)]
        self.result: Beam | None = None
        self._eos_token_id = eos_token_id
        self._limit = limit

    def advance(self, outputs: Sequence[SamplerOutput]) -> list[tuple[int, int]]:
        (output,), (before,) = outputs, self.live
        if not math.isfinite(output.logprob):
            raise InvalidInput(_NOTHING_LEFT)
        self.live = [before.then(output.token, output.logprob, output.logprob, before.slot)]
        if output.token == self._eos_token_id or len(before.tokens) + 1 == self._limit:
            self.result = self.live[0]
        return []

    def settled(self) -> int:
        return len(self.live[0].tokens)


class BeamSearch:
    """Gives the result of transformers' beam search with `early_stopping=False`."""

    def __init__(
        self, slots: Sequence[int], eos_token_id: int, limit: int, length_penalty: float
    ) -> None:
        self.live = [Beam(slots[0])]  # best first
        self.result: Beam | None = None
        self._slots = slots
        self._eos_token_id = eos_token_id
        self._limit = limit
        self._length_penalty = length_penalty
        self._finished: list[Beam] = []  # best first

    def advance(self, outputs: Sequence[SamplerOutput]) -> list[tuple[int, int]]:
        """Takes an output for each live beam. Returns the (source, target) slots to fork."""
        width = len(self._slots)
        options = (
            _Candidate(parent, token, score + output.logprob - output.best[0][1], score)
            for parent, output in zip(self.live, outputs, strict=True)
            for token, score in output.best[: 2 * width]
            if math.isfinite(score)
        )
        candidates = heapq.nlargest(2 * width, options, key=lambda c: c.parent.score + c.score)
        going_on = []
        for rank, candidate in enumerate(candidates):
            parent, token, logprob, gained = candidate
            if token != self._eos_token_id and len(parent.tokens) + 1 < self._limit:
                going_on.append(candidate)
            elif rank < width:
                self._finished.append(parent.then(token, logprob, gained, parent.slot))
        self._finished = heapq.nlargest(width, self._finished, key=self._normalized_score)
        forks = self._place(going_on[:width])
        if not self.live and not self._finished:
            raise InvalidInput(_NOTHING_LEFT)
        full, score = len(self._finished) == width, self._normalized_score
        if not self.live or (full and score(self.live[0]) <= score(self._finished[-1])):
            self.result = self._finished[0]
        return forks

    def settled(self) -> int:
        """Length of the prefix shared by every live beam and the best finished: safe to stream."""
        return common_length(*(beam.tokens for beam in self.live + self._finished[:1]))

    def _normalized_score(self, beam: Beam) -> float:
        return beam.score / math.pow(len(beam.tokens), self._length_penalty)

    def _place(self, chosen: list[_Candidate]) -> list[tuple[int, int]]:
        # A parent's first child inherits its slot; the others take those of beams that ended.
        # So no fork overwrites another's source.
        inherited = {candidate.parent.slot for candidate in chosen}
        spare = [slot for slot in self._slots if slot not in inherited]
        self.live, forks = [], []
        for parent, token, logprob, score in chosen:
            if (slot := parent.slot) in inherited:
                inherited.remove(slot)
            else:
                slot = spare.pop()
                forks.append((parent.slot, slot))
            self.live.append(parent.then(token, logprob, score, slot))
        return forks
