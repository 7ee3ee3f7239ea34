"""Accuracy against references, in percent."""

import re
import statistics
from collections import Counter
from collections.abc import Sequence
from functools import cache

import jiwer
import numpy as np
from numpy.typing import NDArray
from transformers.models.whisper.english_normalizer import (
    BasicTextNormalizer,
    EnglishTextNormalizer,
)

from benchmarks.data import Sample
from model_runtime.checkpoint import open_checkpoint

Errors = NDArray[np.int64]  # [samples, 2]: edits, and the length of the reference


def word_error_rate(samples: Sequence[Sample], texts: Sequence[str]) -> float:
    return error_rate(count_errors(samples, texts))


def count_errors(samples: Sequence[Sample], texts: Sequence[str]) -> Errors:
    """English counts by words, and other languages by characters: some have no spaces."""
    counts = []
    for sample, text in zip(samples, texts, strict=True):
        units = english_words if sample.language == "en" else _characters
        reference = units(sample.text)
        edits = jiwer.process_words(" ".join(reference), " ".join(units(text)))
        counts.append((edits.substitutions + edits.deletions + edits.insertions, len(reference)))
    return np.array(counts)


def error_rate(errors: Errors) -> float:
    edits, length = errors.sum(axis=0)
    return float(100 * edits / length)


def difference_interval(errors: Errors, baseline: Errors) -> tuple[float, float]:
    """The 95% interval of the error rate minus the baseline's, by resampling the files."""
    draws = np.random.default_rng(0).integers(len(errors), size=(1000, len(errors)))
    differences = [error_rate(errors[draw]) - error_rate(baseline[draw]) for draw in draws]
    low, high = np.percentile(differences, [2.5, 97.5])
    return float(low), float(high)


def word_overlap(samples: Sequence[Sample], captions: Sequence[str]) -> float:
    """The mean F1 of each caption's words against those of its closest reference."""
    return 100 * statistics.mean(
        max(_f1(caption, reference) for reference in sample.references)
        for sample, caption in zip(samples, captions, strict=True)
    )


def english_words(text: str) -> list[str]:
    return list(_english_normaliser()(text).split())


def plain_words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


@cache
def _english_normaliser() -> EnglishTextNormalizer:
    spellings = open_checkpoint("openai/whisper-base", weights=False).folder.json("normalizer.json")
    return EnglishTextNormalizer(spellings)


def _characters(text: str) -> list[str]:
    return list("".join(BasicTextNormalizer()(text).split()))


def _f1(text: str, reference: str) -> float:
    ours, theirs = Counter(plain_words(text)), Counter(plain_words(reference))
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total())
