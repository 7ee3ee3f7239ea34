"""Canary's encoder: a FastConformer, which computes only the audio that it is given.

Windows of a batch are padded to the longest. A `padding` mask is True beyond a window's end, and
keeps all that lies there from the features' statistics, the convolutions and attention.
"""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from cache_daemon.kv_cache import KVCache
from encoder_svc.layers import (
    CrossProjection,
    EncoderInput,
    EncoderOutput,
    Pause,
    WindowShape,
    audio_buckets,
    count_samples,
    no_pause,
)
from encoder_svc.mel import mel_filters
from model_runtime.config import ReplicaConfig
from model_runtime.families.canary import (
    FFT,
    FRAME_SAMPLES,
    HOP,
    PREEMPHASIS,
    SUBSAMPLING,
    CanarySpec,
)
from model_runtime.layers import LayerNorm
from model_runtime.weights import Weights

_MIN_SAMPLES = 2 * HOP  # One frame has no variance.
_BATCH_NORM_EPS = 1e-5
_PIECE, _PIECE_STEP = 256, 64  # frames: the longest piece, and what each is a multiple of


class CanaryEncoder:
    cached_tail = False

    def __init__(
        self, config: ReplicaConfig, spec: CanarySpec, weights: Weights, kv_cache: KVCache
    ) -> None:
        self.spec = spec
        self.buckets: Sequence[int] = audio_buckets(spec.window_samples)
        self._runtime = weights.runtime
        self._kv_cache = kv_cache
        self._log_mel = NormalizedLogMel(spec.num_mel_bins, weights.runtime.device)
        self._subsampling = Subsampling(weights, "model.encoder.subsampling")
        distances = _embed_distances(spec).to(weights.runtime.device)
        names = [f"model.encoder.layers.{i}" for i in range(spec.encoder.num_layers)]
        self._layers = [ConformerLayer(spec, weights, name, distances) for name in names]
        crosses = (f"model.decoder.layers.{i}.encoder_attn" for i in range(spec.decoder.num_layers))
        self._cross = CrossProjection(
            weights.backend,
            None,
            [weights.linear(f"{name}.k_proj", f"{name}.v_proj") for name in crosses],
        )

    def blank(self) -> EncoderInput:
        return EncoderInput(b"")

    def measure(self, window: EncoderInput) -> WindowShape:
        samples = max(count_samples(window, self.spec.window_samples), _MIN_SAMPLES)
        return WindowShape(4 * samples, math.ceil(samples // HOP / SUBSAMPLING))

    def forward(
        self,
        media: Tensor,
        sizes: Tensor | None,
        pause: Pause = no_pause,
        watch: Callable[[Tensor], None] | None = None,
    ) -> EncoderOutput:
        """`watch` sees each layer's attention, as [heads, windows, positions, positions]."""
        samples, padded = media.view(torch.float32), sizes is not None
        if sizes is None:
            sizes = torch.full((len(media),), media.shape[1], device=media.device)
        counts = (sizes // 4).clamp(min=_MIN_SAMPLES)
        features, padding = self._log_mel(samples, counts)
        x = self._subsampling(features.to(self._runtime.dtype), padding)
        watched, heads = self.spec.time_map_heads, []
        for i, layer in enumerate(self._layers):
            pause()
            x, attention = layer(x, padding[:, ::SUBSAMPLING] if padded else None)
            heads += [attention[head] for its_layer, head in watched if its_layer == i]
            if watch:
                watch(attention)
        return EncoderOutput(x, torch.stack(heads).mean(0) if heads else None)

    def write(self, encoded: EncoderOutput, slots: Tensor) -> None:
        self._cross.write(encoded.hidden_states, self._kv_cache, slots)
        if encoded.time_maps is not None:
            self._kv_cache.write_time_maps(self.spec, slots, encoded.time_maps)


class NormalizedLogMel:
    """Log-mels in which each bin has mean 0 and variance 1 over the window's own frames."""

    def __init__(self, bins: int, device: torch.device) -> None:
        self._filters = mel_filters(FFT, bins).to(device)
        self._window = torch.hann_window(FRAME_SAMPLES, periodic=False, device=device)

    def __call__(self, samples: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """[windows, samples] and [windows] -> [windows, frames, bins] and its padding."""
        at = torch.arange(samples.shape[1], device=samples.device)
        emphasised = samples - PREEMPHASIS * F.pad(samples[:, :-1], (1, 0))
        emphasised = emphasised.masked_fill(at >= counts[:, None], 0)
        spectrum = torch.stft(
            *(emphasised, FFT, HOP, FRAME_SAMPLES, self._window),
            pad_mode="constant",
            return_complex=True,
        )[..., :-1].mT
        log = ((spectrum.real.square() + spectrum.imag.square()) @ self._filters + 2**-24).log()
        frames = (counts // HOP)[:, None, None]
        padding = at[: log.shape[1], None] >= frames
        mean = log.masked_fill(padding, 0).sum(dim=1, keepdim=True) / frames
        centred = (log - mean).masked_fill(padding, 0)
        deviation = (centred.square().sum(dim=1, keepdim=True) / (frames - 1)).sqrt()
        return centred / (deviation + 1e-5), padding[..., 0]


class Subsampling:
    """Three convolutions of stride 2 over time and frequency, then a projection of each frame."""

    def __init__(self, weights: Weights, name: str) -> None:
        def convolution(index: int) -> tuple[Tensor, Tensor]:
            weight = weights.tensor(f"{name}.layers.{index}.weight")
            bias = weights.tensor(f"{name}.layers.{index}.bias")
            return weight.to(memory_format=torch.channels_last), bias

        self._first = convolution(0)
        self._separable = [(convolution(i), convolution(i + 1)) for i in (2, 5)]
        self._linear = weights.input_linear(*_parameters(weights, f"{name}.linear"))

    def __call__(self, features: Tensor, padding: Tensor) -> Tensor:
        """[windows, frames, bins] -> [windows, positions, hidden_size]."""
        x = (self._convolve_in_pieces if features.is_cpu else self._convolve)(features, padding)
        return self._linear(x.flatten(0, 1)).view(*x.shape[:2], -1)

    def _convolve_in_pieces(self, features: Tensor, padding: Tensor) -> Tensor:
        """Keeps the shapes few and small.

        oneDNN keeps code for each shape that it meets. Between activations of many megabytes,
        that would fragment the heap by about 9 MB for each new length of window.
        """
        frames = features.shape[1]
        # A piece begins one position early, because the first position reads frames before it.
        margins = SUBSAMPLING, -frames % _PIECE_STEP
        features, padding = F.pad(features, (0, 0, *margins)), F.pad(padding, margins, value=True)
        pieces = (slice(i, i + SUBSAMPLING + _PIECE) for i in range(0, frames, _PIECE))
        x = torch.cat([self._convolve(features[:, at], padding[:, at])[:, 1:] for at in pieces], 1)
        return x[:, : math.ceil(frames / SUBSAMPLING)]

    def _convolve(self, features: Tensor, padding: Tensor) -> Tensor:
        """Returns [windows, positions, channels * bins / SUBSAMPLING]."""
        heard = (~padding).to(features.dtype)[:, None, :, None]
        x = _conv2d(features[:, None], *self._first, stride=2).relu_()
        for depthwise, pointwise in self._separable:
            heard = heard[:, :, ::2]
            x = _conv2d(x.mul_(heard), *depthwise, stride=2)
            x = _conv2d(x, *pointwise).relu_()
        return x.transpose(1, 2).flatten(2)


class ConformerLayer:
    def __init__(self, spec: CanarySpec, weights: Weights, name: str, distances: Tensor) -> None:
        def norm(part: str) -> LayerNorm:
            return weights.norm(f"{name}.norm_{part}", spec.encoder.layer_norm_eps)

        self._first = HalfFeedForward(weights, f"{name}.feed_forward1", norm("feed_forward1"))
        self._attention = RelativeAttention(
            weights, f"{name}.self_attn", norm("self_att"), distances
        )
        self._convolution = ConvolutionModule(weights, f"{name}.conv", norm("conv"))
        self._second = HalfFeedForward(weights, f"{name}.feed_forward2", norm("feed_forward2"))
        self._norm = norm("out")

    def __call__(self, x: Tensor, padding: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the next [windows, positions, hidden_size], and the attention's weights."""
        rows = self._first(x.flatten(0, 1))
        rows, attention = self._attention(rows, len(x), padding)
        rows = self._convolution(rows, len(x), padding)
        return self._norm(self._second(rows)).view(x.shape), attention


class HalfFeedForward:
    """Adds half of an MLP's output. The half is folded into its weights."""

    def __init__(self, weights: Weights, name: str, norm: LayerNorm) -> None:
        self._norm = norm
        self._up_proj = weights.linear(f"{name}.linear1")
        weight, bias = _parameters(weights, f"{name}.linear2")
        self._down_proj = weights.make_linear(weight / 2, bias / 2)

    def __call__(self, rows: Tensor) -> Tensor:
        inner = self._up_proj(rows, norm=self._norm, activation="silu")
        return self._down_proj(inner, residual=rows)


class RelativeAttention:
    """Transformer-XL's attention, whose score is (q + u)·k + (q + v)·r(i - j), scaled.

    The queries' projection holds u and the scale. Neither r nor (v - u)·r depends on the audio,
    so both are computed at start, for every distance.
    """

    def __init__(self, weights: Weights, name: str, norm: LayerNorm, distances: Tensor) -> None:
        runtime = weights.runtime
        u, v = (weights.raw(f"{name}.bias_{which}").float() for which in "uv")
        self._heads, scale = len(u), u.shape[1] ** -0.5
        self._norm = norm
        (weight, bias), *others = (_parameters(weights, f"{name}.{part}_proj") for part in "qkv")
        parts = zip((weight * scale, (bias + u.flatten()) * scale), *others, strict=True)
        self._qkv_proj = weights.make_linear(*map(torch.cat, parts))
        self._o_proj = weights.linear(f"{name}.o_proj")
        projection = weights.tensor(f"{name}.relative_k_proj.weight", torch.float32)
        keys = (distances @ projection.T).unflatten(1, u.shape).transpose(0, 1)
        bias = ((v - u) * scale).to(runtime.device)[:, None] @ keys.mT
        self._distance_keys = keys.to(runtime.dtype).contiguous()  # [heads, distances, head_dim]
        self._distance_bias = bias.to(runtime.dtype)  # [heads, 1, distances]

    def __call__(self, rows: Tensor, windows: int, padding: Tensor | None) -> tuple[Tensor, Tensor]:
        length = len(rows) // windows
        qkv = self._qkv_proj(rows, norm=self._norm).view(windows, length, 3, self._heads, -1)
        queries, keys, values = qkv.permute(2, 3, 0, 1, 4)  # [heads, windows, length, head_dim]
        middle = self._distance_keys.shape[1] // 2
        near = slice(middle - length + 1, middle + length)
        by_distance = torch.baddbmm(
            self._distance_bias[..., near], queries.flatten(1, 2), self._distance_keys[:, near].mT
        ).unflatten(1, (windows, length))
        # Query i finds key j in column length - 1 - i + j, so each row starts one column sooner.
        strides = (*by_distance.stride()[:2], 2 * length - 2, 1)
        scores = queries @ keys.mT
        scores += by_distance.as_strided(scores.shape, strides, length - 1)
        if padding is not None:
            scores.masked_fill_(padding[:, None], -torch.inf)
        attention = scores.softmax(dim=3)  # [heads, windows, length, length]
        attended = (attention @ values).permute(1, 2, 0, 3).reshape(rows.shape)
        return self._o_proj(attended, residual=rows), attention


class ConvolutionModule:
    """A gated projection, a depthwise convolution that holds its BatchNorm, and a projection."""

    def __init__(self, weights: Weights, name: str, norm: LayerNorm) -> None:
        runtime = weights.runtime
        self._norm = norm
        self._up_proj, self._down_proj = (
            weights.make_linear(*_parameters(weights, f"{name}.pointwise_conv{i}")) for i in (1, 2)
        )
        weight, bias = _parameters(weights, f"{name}.depthwise_conv")
        gamma, beta, mean, variance = (
            weights.raw(f"{name}.norm.{part}").float()
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        gain = gamma * (variance + _BATCH_NORM_EPS).rsqrt()
        self._weight = (weight * gain[:, None])[:, None, None].to(runtime.device, runtime.dtype)
        self._bias = ((bias - mean) * gain + beta).to(runtime.device, runtime.dtype)

    def __call__(self, rows: Tensor, windows: int, padding: Tensor | None) -> Tensor:
        x = F.glu(self._up_proj(rows, norm=self._norm)).unflatten(0, (windows, 1, -1))
        if padding is not None:
            x.masked_fill_(padding[:, None, :, None], 0)
        # As an image of one line with its channels last, it is convolved where it lies.
        x = _conv2d(x.permute(0, 3, 1, 2), self._weight, self._bias)
        x = F.silu(x, inplace=True).permute(0, 2, 3, 1).reshape(rows.shape).contiguous()
        return self._down_proj(x, residual=rows)


def _conv2d(x: Tensor, weight: Tensor, bias: Tensor, stride: int = 1) -> Tensor:
    """Pads by half a kernel. F.conv2d would let cuDNN round float32, the exact path, to TF32."""
    padding, groups = [size // 2 for size in weight.shape[2:]], x.shape[1] // weight.shape[1]
    return torch._convolution(
        *(x, weight, bias, (stride, stride), padding),
        dilation=(1, 1),
        transposed=False,
        output_padding=(0, 0),
        groups=groups,
        benchmark=False,
        deterministic=False,
        cudnn_enabled=True,
        allow_tf32=False,
    )


def _embed_distances(spec: CanarySpec) -> Tensor:
    """Returns interleaved sines and cosines of each distance i - j, from the largest down."""
    longest, width = spec.max_source_positions - 1, spec.encoder.hidden_size
    frequencies = 1 / 10_000 ** (torch.arange(0, width, 2) / width)
    angles = torch.arange(longest, -longest - 1, -1)[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)


def _parameters(weights: Weights, name: str) -> tuple[Tensor, Tensor]:
    """Returns a layer's weight, as a matrix, and its bias. Float32, so that folding is exact."""
    return weights.raw(f"{name}.weight").flatten(1).float(), weights.raw(f"{name}.bias").float()
