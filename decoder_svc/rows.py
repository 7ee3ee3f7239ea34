"""What the scheduler hands to a step, and what it gets back. No torch."""

from collections.abc import Sequence
from itertools import chain
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from model_runtime.config import MAX_BEAMS

T = TypeVar("T")

# Tokens that a step returns for each row. Any beam may need all its siblings' places, twice over.
BEST = 2 * MAX_BEAMS
# Tokens of a prompt that `extend` runs between two steps.
EXTEND_TOKENS = 64
# As a row's token: the one that the step before sampled, which the host has not seen yet.
PENDING = -1


class Row(NamedTuple, Generic[T]):
    """One token of a step. The scheduler fills it with numbers; in the step, each field is a
    tensor with one entry for each row."""

    token: T
    position: T
    self_slot: T
    # The rest is the same for all rows of a job.
    cross_slot: T
    cross_length: T  # positions of that slot that the window fills
    suppression: T  # which of LogitsProcessorState's sets of suppressed tokens applies
    prompt_length: T
    probe_token: T
    min_new_tokens: T
    timestamps: T
    in_beam: T
    no_repeat_ngram_size: T
    top_k: T
    seed: T
    repetition_penalty: T
    temperature: T
    top_p: T


INTEGER_FIELDS = Row._fields.index("repetition_penalty")


def write_rows(rows: Sequence[Row[float]], inputs: NDArray[np.int64]) -> None:
    """Fills a step's input, [fields, rows]. Fractions go as the bits of a float64, so that one
    copy carries everything."""
    fields = np.fromiter(chain.from_iterable(rows), np.float64).reshape(len(rows), -1).T
    inputs[:INTEGER_FIELDS] = fields[:INTEGER_FIELDS]
    inputs[INTEGER_FIELDS:].view(np.float64)[:] = fields[INTEGER_FIELDS:]


def plain_row(
    token: int, position: int, self_slot: int, cross_slot: int, cross_length: int
) -> Row[float]:
    """Returns a greedy row, with the suppressed tokens that are kept for its self slot."""
    place = token, position, self_slot, cross_slot, cross_length
    return Row(*place, self_slot, 1, 0, 0, 0, 0, 0, 1, 0, 1, 0, 1)


class PrefillChunk(NamedTuple):
    tokens: Sequence[int]
    start: int
    self_slot: int
    cross_slot: int
    cross_length: int


class SamplerOutput(NamedTuple):
    token: int  # the likeliest, or the sampled one
    logprob: float  # among the tokens that the logits processors leave
    probe_probability: float
    # For beams only: (token, log-probability among all tokens), best first.
    best: list[tuple[int, float]]


OUTPUT_WIDTH = 3 + 2 * BEST
