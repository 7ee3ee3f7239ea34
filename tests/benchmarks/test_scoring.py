from pathlib import Path

import pytest

from benchmarks.data import Sample
from benchmarks.scoring import word_error_rate, word_overlap


def sample(*references, language="en"):
    return Sample(Path("unused"), references, language=language)


def test_english_is_normalised_as_whisper_does():
    reference = sample("MISTER HALE DID NOT SEE TWENTY ONE COLOURS")
    assert word_error_rate([reference], ["Mr. Hale didn't see 21 colors."]) == 0


def test_errors_are_pooled_over_files_and_an_empty_text_loses_every_word():
    samples = [sample("red green blue"), sample("yellow")]
    assert word_error_rate(samples, ["red green blue", ""]) == 25


def test_other_languages_count_characters():
    assert word_error_rate([sample("广州 市房", language="zh")], ["广州市场。"]) == 25


def test_a_caption_is_scored_against_its_closest_reference():
    photograph = sample("A cat.", "A dog on a sofa.")
    assert word_overlap([photograph], ["a dog sleeps"]) == pytest.approx(50)
