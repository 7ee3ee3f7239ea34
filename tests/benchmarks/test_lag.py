import pytest

from benchmarks.lag import word_lags
from slotstream import Retract, Segment, TextDelta, Word

SPOKEN = [
    Word(f" {text}", start=index, end=index + 1, probability=1)
    for index, text in enumerate(["The", "quick", "brown", "fox,", "the", "end."])
]


def delta(text, window=0):
    return TextDelta(text, [], [], window, channel=0)


def test_a_word_lags_from_its_end_until_it_is_first_shown():
    events = [
        (2.5, delta(" the quick")),
        (4.25, Retract(0, 0, "revised")),
        (4.5, delta(" The quick brown fox")),
        (5.0, Segment(0, 0, 4, " The quick brown fox.")),
        (6.25, delta(" The end", window=1)),
    ]
    assert word_lags(SPOKEN, events) == pytest.approx([1.5, 0.5, 1.5, 0.5, 1.25, 0.25])


def test_a_misheard_word_counts_as_shown_with_the_words_after_it():
    events = [(2.0, delta(" the quack")), (4.5, delta(" brown fox")), (7.0, delta(" the end"))]
    assert word_lags(SPOKEN, events)[:4] == pytest.approx([1, 2.5, 1.5, 0.5])


def test_invented_text_does_not_hide_the_lag():
    events = [(6.0, delta(" thank you for watching this video")), (9.0, delta(" bye"))]
    assert word_lags(SPOKEN, events) == pytest.approx([8, 7, 6, 5, 4, 3])
