import pytest

from benchmarks.word_times import percent_close, start_errors


def test_only_words_that_both_got_right_are_compared():
    ours = [(" The", 0.1), (" mourning", 0.5), (" train", 1.0), (" left.", 2.0)]
    theirs = [(" Oh,", 0.0), (" the", 0.3), (" mourning", 0.5), (" rain", 1.0), (" left", 1.5)]
    errors = start_errors("THE MORNING TRAIN LEFT", ours, theirs)
    assert errors == pytest.approx([-0.2, 0.5])
    assert percent_close(errors) == 50
