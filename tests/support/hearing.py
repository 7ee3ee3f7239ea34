"""Reads a recording, and finds where a known clip is in it."""

import io

import numpy as np

from slotstream.gateway.media.audio import AudioReader
from tests.support.media import RATE


def read(data, max_seconds=3600, **options):
    """[channels, samples], and the warnings."""
    with AudioReader(io.BytesIO(data), max_seconds=max_seconds, **options) as reader:
        return np.concatenate(list(reader.blocks()), axis=1), reader.warnings


def locate(clip, samples):
    """When the clip best matches, how alike the two are there (0 to 1), and the gain."""
    size = 1 << (len(samples) + len(clip)).bit_length()
    match = np.fft.irfft(np.fft.rfft(samples, size) * np.fft.rfft(clip, size).conj(), size)
    start = int(np.abs(match).argmax())
    start -= size if start > len(samples) else 0
    there = samples[max(start, 0) : start + len(clip)]
    likeness = abs(match[start]) / np.sqrt((clip @ clip) * (there @ there) + 1e-12)
    return start / RATE, likeness, abs(match[start]) / (clip @ clip)


def assert_heard(clip, samples, at, within=0.07):
    """`within` allows for the delay of codecs that do not declare theirs."""
    start, likeness, gain = locate(clip, samples)
    assert abs(start - at) <= within, f"heard at {start} s"
    assert likeness > 0.9
    assert 0.7 < gain < 1.3
