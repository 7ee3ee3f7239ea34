"""Reads and makes test audio: mono float32 at 16 kHz. The peers' environment imports it too."""

import wave
from collections.abc import Iterable
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray

RATE = 16000
Samples = NDArray[np.float32]


def read_audio(path: Path) -> Samples:
    resampler = av.AudioResampler("flt", "mono", RATE)
    with av.open(str(path)) as container:
        frames = [*container.decode(audio=0), None]
    blocks = [block.to_ndarray()[0] for frame in frames for block in resampler.resample(frame)]
    return np.concatenate(blocks, dtype=np.float32)


def write_wav(path: Path, blocks: Iterable[Samples]) -> float:
    """Returns the file's length in seconds."""
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        for block in blocks:
            file.writeframes(to_pcm(block))
        return file.getnframes() / RATE


def to_pcm(samples: Samples) -> bytes:
    return np.round(np.clip(samples, -1, 1) * 32767).astype("<i2").tobytes()


def silence(seconds: float) -> Samples:
    return np.zeros(round(seconds * RATE), np.float32)


def cut(samples: Samples, start: float, end: float) -> Samples:
    return samples[max(0, round(start * RATE)) : round(end * RATE)]


def with_noise(samples: Samples, snr_decibels: float) -> Samples:
    """Adds white noise, the same every time."""
    level = np.sqrt(np.mean(samples**2)) / 10 ** (snr_decibels / 20)
    noisy = samples + np.random.default_rng(0).normal(0, level, len(samples))
    return np.asarray(noisy, np.float32)


def with_peak(samples: Samples, decibels: float) -> Samples:
    return np.asarray(samples * 10 ** (decibels / 20) / np.abs(samples).max(), np.float32)
