"""Whisper's encoder, with the cached tail.

Whisper reads 30 s whatever the clip's length, and fails without the padding. The cached tail keeps
the padding but does not compute it: a silent window is encoded once, at start, and a clip's
positions attend to its keys and values for all that lies beyond the audio and a margin.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from cache_daemon.kv_cache import KVCache
from encoder_svc.layers import (
    CrossProjection,
    EncoderInput,
    EncoderLayer,
    EncoderOutput,
    Pause,
    WindowShape,
    audio_buckets,
    copy_to_slots,
    count_samples,
    no_pause,
)
from encoder_svc.mel import mel_filters
from model_runtime.config import SAMPLE_RATE, ReplicaConfig
from model_runtime.families.whisper import (
    HOP,
    SAMPLES_PER_POSITION,
    SECONDS_PER_POSITION,
    WINDOW_SAMPLES,
    WhisperSpec,
)
from model_runtime.kernels.plain import Tail
from model_runtime.layers import Linear
from model_runtime.weights import Weights

_FFT = 400
_DYNAMIC_RANGE = 8  # powers of ten


class LogMel:
    def __init__(self, bins: int, device: torch.device) -> None:
        self._filters = mel_filters(_FFT, bins).to(device)
        self._window = torch.hann_window(_FFT, device=device)

    def __call__(self, samples: Tensor) -> Tensor:
        """[windows, samples] -> [windows, samples / HOP, bins]."""
        spectrum = torch.stft(samples, _FFT, HOP, window=self._window, return_complex=True)
        spectrum = spectrum[..., :-1].transpose(1, 2)
        power = spectrum.real.square() + spectrum.imag.square()
        log = (power @ self._filters).clamp(min=1e-10).log10()
        floor = log.amax(dim=(1, 2), keepdim=True) - _DYNAMIC_RANGE
        return (torch.maximum(log, floor) + 4) / 4


_MARGIN = round(3 / SECONDS_PER_POSITION)
_SILENCE = -0.7  # What padding becomes in the log-mel of speech at a usual level.
# The weights whose accuracy was measured to hold with the tail, by `Weights.fingerprint`, and for
# audio of at least how many seconds. The study is in docs/performance.md.
_MEASURED_WITH_TAIL = {
    "b4e2617c4a5eaaaa": 0,  # openai/whisper-base
    "01d4796c3beb0ddc": 2,  # openai/whisper-large-v3-turbo, which adds words to a lone one
}


class WhisperEncoder:
    def __init__(
        self, config: ReplicaConfig, spec: WhisperSpec, weights: Weights, kv_cache: KVCache
    ) -> None:
        self.spec = spec
        self.buckets: Sequence[int] = audio_buckets(WINDOW_SAMPLES)
        self._runtime = weights.runtime
        self._kv_cache = kv_cache
        self._log_mel = LogMel(spec.num_mel_bins, weights.runtime.device)
        self._conv1 = weights.input_linear(*_as_linear(weights, "model.encoder.conv1"))
        self._conv2 = weights.make_linear(*_as_linear(weights, "model.encoder.conv2"))
        self._positions = weights.tensor("model.encoder.embed_positions.weight")
        self._layers = [_layer(spec, weights, i) for i in range(spec.encoder.num_layers)]
        crosses = (f"model.decoder.layers.{i}.encoder_attn" for i in range(spec.decoder.num_layers))
        self._cross = CrossProjection(
            weights.backend,
            weights.norm("model.encoder.layer_norm", spec.encoder.layer_norm_eps),
            [weights.linear(f"{name}.k_proj", f"{name}.v_proj") for name in crosses],
        )
        self._least_for_tail = _least_samples_for_tail(config, weights)
        self.cached_tail = self._least_for_tail is not None
        if not self.cached_tail:
            self.buckets = self.buckets[-1:]
        self._tails: list[Tensor] = []  # for each layer, packed from the last position backwards
        if self.cached_tail:
            self._encode_silence(spec)

    def blank(self) -> EncoderInput:
        return EncoderInput(bytes(4 * SAMPLES_PER_POSITION))

    def measure(self, window: EncoderInput) -> WindowShape:
        samples, least = count_samples(window, WINDOW_SAMPLES), self._least_for_tail
        computed = whole = len(self._positions)
        if least is not None and samples >= least and not window.full:
            computed = min(math.ceil(samples / SAMPLES_PER_POSITION) + _MARGIN, whole)
        return WindowShape(4 * SAMPLES_PER_POSITION * computed, whole, exact=computed == whole)

    def forward(
        self, media: Tensor, sizes: Tensor | None, pause: Pause = no_pause
    ) -> EncoderOutput:
        x = self._embed(self._log_mel(media.view(torch.float32)))
        rest = len(self._positions) - x.shape[1]
        for i, layer in enumerate(self._layers):
            pause()
            x = layer(x, Tail(self._tails[i], rest) if rest else None)
        return EncoderOutput(x)

    def write(self, encoded: EncoderOutput, slots: Tensor) -> None:
        self._cross.write(encoded.hidden_states, self._kv_cache, slots)
        if (end := encoded.hidden_states.shape[1]) < len(self._positions):
            tail = self._silent_slot[..., end:, :]
            copy_to_slots(self._kv_cache.cross_kv[..., end:, :], slots, tail)

    def _embed(self, features: Tensor) -> Tensor:
        x = _convolve(self._conv1, features.to(self._runtime.dtype), stride=1)
        x = _convolve(self._conv2, x, stride=2)
        return x + self._positions[: x.shape[1]]

    def _encode_silence(self, spec: WhisperSpec) -> None:
        shape = (1, 2 * spec.max_source_positions, spec.num_mel_bins)
        x = self._embed(torch.full(shape, _SILENCE, device=self._runtime.device))
        for layer in self._layers:
            _, keys, values = layer.project(x)[0].flip(0).unbind(1)
            self._tails.append(layer.backend.pack_tail(keys, values))
            x = layer(x)
        self._silent_slot = torch.empty_like(self._kv_cache.cross_kv[:, :, :1])
        first = torch.zeros(1, dtype=torch.int64, device=x.device)
        self._cross.write(x, KVCache(self._silent_slot, self._kv_cache.self_kv), first)


def _least_samples_for_tail(config: ReplicaConfig, weights: Weights) -> int | None:
    """Returns None if the tail is never used, as on float32's exact path."""
    measured = config.precision == "auto" and not weights.runtime.is_cuda
    wanted = measured if config.cached_tail is None else config.cached_tail
    if not wanted or weights.runtime.precision == "float32":
        return None
    seconds = _MEASURED_WITH_TAIL.get(weights.fingerprint(), 0 if config.cached_tail else None)
    return None if seconds is None else seconds * SAMPLE_RATE


def _as_linear(weights: Weights, name: str) -> tuple[Tensor, Tensor]:
    return weights.raw(f"{name}.weight").transpose(1, 2).flatten(1), weights.raw(f"{name}.bias")


def _convolve(linear: Linear, x: Tensor, stride: int) -> Tensor:
    """A convolution over 3 frames, then GELU. With channels last, 3 frames are one row."""
    windows, _, channels = x.shape
    rows = F.pad(x, (0, 0, 1, 1)).flatten(1).unfold(1, 3 * channels, stride * channels)
    return linear(rows.flatten(0, 1), activation="gelu").view(windows, rows.shape[1], -1)


def _layer(spec: WhisperSpec, weights: Weights, index: int) -> EncoderLayer:
    name, eps = f"model.encoder.layers.{index}", spec.encoder.layer_norm_eps
    return EncoderLayer(
        backend=weights.backend,
        num_heads=spec.encoder.num_heads,
        self_attn_norm=weights.norm(f"{name}.self_attn_layer_norm", eps),
        qkv_proj=weights.linear(*(f"{name}.self_attn.{part}_proj" for part in "qkv")),
        o_proj=weights.linear(f"{name}.self_attn.out_proj"),
        mlp_norm=weights.norm(f"{name}.final_layer_norm", eps),
        up_proj=weights.linear(f"{name}.fc1"),
        down_proj=weights.linear(f"{name}.fc2"),
    )
