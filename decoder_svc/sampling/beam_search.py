"""How the outcomes of steps become text: one sequence, or a beam search. No torch."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass

from decoder_svc.rows import Outcome

_NOTHING_LEFT = "the options leave no usable token: they ban them all"


def common_length(*sequences: Sequence[int]) -> int:
    """How many tokens they all begin with."""
    differ = (i for i, tokens in enumerate(zip(*sequences, strict=False)) if len(set(tokens)) > 1)
    return next(differ, min(map(len, sequences)))


@dataclass(frozen=True)
class Hypothesis:
    slot: int  # the self slot that holds all but its last token
    tokens: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()
    score: float = 0.0  # their sum

    def then(self, token: int, logprob: float, slot: int) -> "Hypothesis":
        tokens, logprobs = (*self.tokens, token), (*self.logprobs, logprob)
        return Hypothesis(slot, tokens, logprobs, self.score + logprob)


class SingleSearch:
    """Follows the token that the step chose."""

    def __init__(self, slot: int, stop_token: int, limit: int) -> None:
        self.live = [Hypothesis(slot)]
        self.result: Hypothesis | None = None
        self._stop_token = stop_token
        self._limit = limit

    def advance(self, outcomes: Sequence[Outcome]) -> list[tuple[int, int]]:
        (outcome,), (before,) = outcomes, self.live
        if not math.isfinite(outcome.logprob):
            raise ValueError(_NOTHING_LEFT)
        self.live = [before.then(outcome.token, outcome.logprob, before.slot)]
        if outcome.token == self._stop_token or len(before.tokens) + 1 == self._limit:
            self.result = self.live[0]
        return []

    def settled(self) -> int:
        return len(self.live[0].tokens)


class BeamSearch:
    """Gives the result of transformers' beam search with `early_stopping=False`."""

    def __init__(
        self, slots: Sequence[int], stop_token: int, limit: int, length_penalty: float
    ) -> None:
        self.live = [Hypothesis(slots[0])]  # best first
        self.result: Hypothesis | None = None
        self._slots = slots
        self._stop_token = stop_token
        self._limit = limit
        self._length_penalty = length_penalty
        self._finished: list[Hypothesis] = []  # best first

    def advance(self, outcomes: Sequence[Outcome]) -> list[tuple[int, int]]:
        """Takes an outcome for each live beam. Returns the (source, target) slots to fork."""
        width = len(self._slots)
        candidates = heapq.nlargest(
            2 * width,
            (
                (parent, token, logprob)
                for parent, outcome in zip(self.live, outcomes, strict=True)
                for token, logprob in outcome.best[: 2 * width]
                if math.isfinite(logprob)
            ),
            key=lambda candidate: candidate[0].score + candidate[2],
        )
        going_on = []
        for rank, (parent, token, logprob) in enumerate(candidates):
            if token != self._stop_token and len(parent.tokens) + 1 < self._limit:
                going_on.append((parent, token, logprob))
            elif rank < width:
                self._finished.append(parent.then(token, logprob, parent.slot))
        self._finished = heapq.nlargest(width, self._finished, key=self._merit)
        forks = self._place(going_on[:width])
        if not self.live and not self._finished:
            raise ValueError(_NOTHING_LEFT)
        full = len(self._finished) == width
        if not self.live or (full and self._merit(self.live[0]) <= self._merit(self._finished[-1])):
            self.result = self._finished[0]
        return forks

    def settled(self) -> int:
        """How many tokens all that may yet win have in common."""
        return common_length(*(beam.tokens for beam in self.live + self._finished[:1]))

    def _merit(self, beam: Hypothesis) -> float:
        return beam.score / math.pow(len(beam.tokens), self._length_penalty)

    def _place(self, chosen: list[tuple[Hypothesis, int, float]]) -> list[tuple[int, int]]:
        # A parent's first child inherits its slot; the others take those of beams that ended.
        # So no fork overwrites another's source.
        inherited = {parent.slot for parent, _, _ in chosen}
        spare = [slot for slot in self._slots if slot not in inherited]
        self.live, forks = [], []
        for parent, token, logprob in chosen:
            if (slot := parent.slot) in inherited:
                inherited.remove(slot)
            else:
                slot = spare.pop()
                forks.append((parent.slot, slot))
            self.live.append(parent.then(token, logprob, slot))
        return forks
