"""Whisper's log-mel spectrogram, computed on the encoder's device."""

import torch
from torch import Tensor
from transformers.audio_utils import mel_filter_bank

from model_runtime.families.whisper import HOP, SAMPLE_RATE

_FFT = 400
_DYNAMIC_RANGE = 8  # powers of ten


class LogMel:
    def __init__(self, bins: int, device: torch.device) -> None:
        filters = mel_filter_bank(
            _FFT // 2 + 1, bins, 0, SAMPLE_RATE / 2, SAMPLE_RATE, norm="slaney", mel_scale="slaney"
        )
        self._filters = torch.from_numpy(filters).to(device, torch.float32)
        self._window = torch.hann_window(_FFT, device=device)

    def __call__(self, samples: Tensor) -> Tensor:
        """[windows, samples] -> [windows, samples / HOP, bins]."""
        spectrum = torch.stft(samples, _FFT, HOP, window=self._window, return_complex=True)
        spectrum = spectrum[..., :-1].transpose(1, 2)
        power = spectrum.real.square() + spectrum.imag.square()
        log = (power @ self._filters).clamp(min=1e-10).log10()
        floor = log.amax(dim=(1, 2), keepdim=True) - _DYNAMIC_RANGE
        return (torch.maximum(log, floor) + 4) / 4
