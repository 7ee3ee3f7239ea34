"""Resampling to 16 kHz, and mixing channels so that none is lost."""

from collections.abc import Sequence

import av
import numpy as np
from numpy.typing import NDArray

from model_runtime.families.whisper import SAMPLE_RATE

Samples = NDArray[np.float32]

# Stored floats may pass full scale, even as far as 16-bit integers go.
LOUDEST_STORED = 32_768.0
# Lossy codecs overshoot a little. Given damaged bits, they make noise that drowns a whole window.
LOUDEST_DECODED = 4.0
_MIX_SAMPLES = SAMPLE_RATE  # the stretch that shares one set of weights
_FADE_SAMPLES = SAMPLE_RATE // 100
_OPPOSED = -0.25  # a correlation below this means that a channel is wired backwards


class Resampler:
    """Turns frames of one rate, format and layout into float32 [channels, samples] at 16 kHz."""

    def __init__(self) -> None:
        self._resampler = av.AudioResampler(format="fltp", rate=SAMPLE_RATE, threads=1)

    def resample(self, frame: av.AudioFrame | None) -> list[Samples]:
        """None flushes what the filter still holds."""
        return [np.asarray(out.to_ndarray(), np.float32) for out in self._resampler.resample(frame)]


def mute_nonsense(samples: Samples, loudest: float = LOUDEST_STORED) -> Samples:
    """Zeroes what is not a number, or too loud to be sound."""
    if np.abs(samples).max(initial=0) <= loudest:
        return samples
    return np.where(np.abs(samples) <= loudest, samples, np.float32(0))


class Mixer:
    """Mixes channels into one that is as loud as the loudest of them.

    A plain mean would cancel channels in opposite phase, and bury one voice among silent channels.
    """

    def __init__(self, names: Sequence[str]) -> None:
        # Films keep their dialogue in the centre.
        self._shares = np.array([2.0 if name == "FC" else 1.0 for name in names])
        self._weights: Samples | None = None

    def mix(self, samples: Samples) -> Samples:
        """[channels, samples] to [1, samples]."""
        if len(samples) == 1:
            return samples
        starts = range(0, samples.shape[1], _MIX_SAMPLES)
        return np.concatenate([self._mix(samples[:, i : i + _MIX_SAMPLES]) for i in starts])[None]

    def _mix(self, samples: Samples) -> Samples:
        weights = self._choose_weights(samples)
        mixed: Samples = np.einsum("c,cs->s", weights, samples)
        if self._weights is not None:  # Changing weights at once would click.
            head = samples[:, :_FADE_SAMPLES]
            fade = np.linspace(1, 0, head.shape[1], dtype=np.float32)
            mixed[:_FADE_SAMPLES] += fade * np.einsum("c,cs->s", self._weights - weights, head)
        self._weights = weights
        return mixed

    def _choose_weights(self, samples: Samples) -> Samples:
        # einsum, unlike @, starts no BLAS threads to compete with the models.
        centred = samples - samples.mean(axis=1, keepdims=True)
        products = np.einsum("as,bs->ab", centred, centred).astype(np.float64)
        weights = np.zeros(len(samples))
        for channel, share in enumerate(self._shares):
            scale = np.sqrt(abs(weights @ products @ weights) * products[channel, channel])
            opposed = weights @ products[channel] < _OPPOSED * scale
            weights[channel] = -share if opposed else share
        energy = weights @ products @ weights
        gain = np.sqrt(products.diagonal().max() / energy) if energy > 0 else 0.0
        return np.asarray(weights * np.clip(gain, 1 / self._shares.sum(), 1), np.float32)
