"""Resamples to 16 kHz, mixes channels so that none is lost, and decodes raw live audio."""

from collections.abc import Sequence

import av
import numpy as np
from numpy.typing import NDArray

from model_runtime.config import SAMPLE_RATE
from slotstream.errors import invalid
from slotstream_protos.v1 import speech_pb2

Samples = NDArray[np.float32]

_INTEGER_RANGES = (1.0, 2.0**15, 2.0**23, 2.0**31)
# Lossy codecs overshoot a little. Given damaged bits, they make noise that drowns a whole window.
_LOUDEST = 4.0
_LOUDEST_BANG = 256.0  # Recorders that write floats go past full scale by design.
_CLIPPED_SHARE = 0.04
_LEAST_OFFSET = 0.01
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


def from_pcm16(data: bytes | bytearray) -> Samples:
    """Returns 16-bit mono samples as [1, samples]."""
    samples: Samples = np.multiply(np.frombuffer(data, "<i2"), np.float32(2**-15))
    return samples[None]


class FullScale:
    """Brings one stream to the range of -1 to 1, and mutes what cannot be sound.

    Programs write floats that still have the range of the integers that they were. Only raw samples
    are `stored`, and can be like that.
    """

    def __init__(self, *, stored: bool) -> None:
        self._stored = stored
        self._scale = 1.0
        self._ordinary = False  # It has had sound that is too fine for integers.

    def __call__(self, samples: Samples) -> Samples:
        peak = max(samples.max(initial=0), -samples.min(initial=0))
        if self._stored and not self._ordinary and samples.size:
            self._ordinary = bool(0 < np.median(np.abs(samples[..., ::7])) < 0.5)
        loudest = _LOUDEST_BANG if self._stored and self._ordinary else _LOUDEST
        if self._stored and not peak <= max(loudest, _LOUDEST * self._scale):
            sizes = np.abs(samples)
            # Damage is a few wild values, or else values of any size.
            if (sizes <= _INTEGER_RANGES[-1]).mean() > 0.99:
                usual = np.nanpercentile(sizes, 99)
                ranges = (
                    each for each in _INTEGER_RANGES if usual <= max(loudest, _LOUDEST * each)
                )
                self._scale = max(self._scale, next(ranges, self._scale))
        if self._scale != 1:
            samples, peak = samples / np.float32(self._scale), peak / self._scale
        if peak <= _LOUDEST:
            return samples
        return np.where(abs(samples) <= loudest, samples.clip(-_LOUDEST, _LOUDEST), 0)


def without_offset(block: Samples) -> Samples:
    """Takes out a DC offset, which hides quiet speech from the VAD. For seconds of audio."""
    offset = block[:, ::7].mean(axis=1, keepdims=True)
    return block - offset if np.abs(offset).max() > _LEAST_OFFSET else block


def is_clipped(samples: Samples) -> bool:
    """True if much of it lies near its peak, which speech reaches only for moments."""
    sizes = np.abs(samples[::7] - samples[::7].mean())
    return bool((sizes > 0.75 * sizes.max()).mean() > _CLIPPED_SHARE)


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


MIN_SAMPLE_RATE = 8_000
MAX_SAMPLE_RATE = 192_000

# FFmpeg's decoder, and the bytes of one sample.
_ENCODINGS = {
    speech_pb2.ENCODING_UNSPECIFIED: ("pcm_s16le", 2),
    speech_pb2.ENCODING_PCM_S16LE: ("pcm_s16le", 2),
    speech_pb2.ENCODING_PCM_F32LE: ("pcm_f32le", 4),
    speech_pb2.ENCODING_MULAW: ("pcm_mulaw", 1),
    speech_pb2.ENCODING_ALAW: ("pcm_alaw", 1),
}


class PcmDecoder:
    """Gives float32 [samples] at 16 kHz, the same however the bytes are cut into chunks."""

    def __init__(self, sample_rate: int, encoding: speech_pb2.Encoding.ValueType) -> None:
        if not MIN_SAMPLE_RATE <= sample_rate <= MAX_SAMPLE_RATE:
            rates = f"from {MIN_SAMPLE_RATE} to {MAX_SAMPLE_RATE}"
            raise invalid(f"sample_rate must be {rates}, not {sample_rate}")
        if encoding not in _ENCODINGS:
            raise invalid(f"encoding must be PCM_S16LE, PCM_F32LE, MULAW or ALAW, not {encoding}")
        codec, self._width = _ENCODINGS[encoding]
        decoder = av.CodecContext.create(codec, "r")
        assert isinstance(decoder, av.AudioCodecContext)
        decoder.sample_rate = sample_rate
        decoder.layout = av.AudioLayout("mono")
        self._decoder = decoder
        self._resampler = Resampler()
        self._full_scale = FullScale(stored=True)
        self._partial_sample = b""

    def feed(self, chunk: bytes) -> Samples:
        data = self._partial_sample + chunk
        whole = len(data) - len(data) % self._width
        self._partial_sample = data[whole:]
        frames = self._decoder.decode(av.Packet(data[:whole])) if whole else []
        return self._join([piece for frame in frames for piece in self._resampler.resample(frame)])

    def flush(self) -> Samples:
        """The last few samples, once the input has closed."""
        return self._join(self._resampler.resample(None))

    def _join(self, pieces: list[Samples]) -> Samples:
        return self._full_scale(np.concatenate(pieces, axis=1)[0]) if pieces else np.zeros(0, "f4")
