"""Which of the words that two passes agree on may be committed."""

import math

import pytest

from slotstream.gateway.speech.interim import _sure_tokens


@pytest.mark.parametrize(
    ("probabilities", "words", "committed"),
    [
        ([0.9, 0.9, 0.9, 0.9], 3, 4),
        ([0.9, 0.7, 0.7, 0.9], 3, 1),  # A word's tokens count together.
        ([0.9, 0.7, 0.7, 0.9], 5, 1),
        ([0.9, 0.7, 0.7, 0.9], 6, 4),
    ],
)
def test_a_doubtful_word_holds_back_the_rest_until_more_follow(probabilities, words, committed):
    assert _sure_tokens([1, 2, 1], list(map(math.log, probabilities)), words) == committed
