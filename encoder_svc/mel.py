"""The mel filter bank of the speech encoders. transformers' own takes seconds to import."""

import math

import torch
from torch import Tensor

from model_runtime.config import SAMPLE_RATE


def mel_filters(fft: int, bins: int) -> Tensor:
    """Returns Slaney's triangles of equal area, as [fft / 2 + 1, bins]."""
    # The scale is linear up to 1 kHz, which is 15 mels, and logarithmic beyond.
    step, nyquist = math.log(6.4) / 27, SAMPLE_RATE / 2
    mels = torch.linspace(0, 15 + math.log(nyquist / 1000) / step, bins + 2, dtype=torch.float64)
    corners = torch.where(mels < 15, mels * 1000 / 15, 1000 * (step * (mels - 15)).exp())
    low, peak, high = corners.unfold(0, 3, 1).T
    hertz = torch.linspace(0, nyquist, fft // 2 + 1, dtype=torch.float64)[:, None]
    triangles = torch.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak))
    filters: Tensor = triangles.clamp(min=0) * 2 / (high - low)
    return filters.float()
