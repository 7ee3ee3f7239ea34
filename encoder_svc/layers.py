"""What the encoders share: their interface, a transformer layer, and the cross projection."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from cache_daemon.kv_cache import KVCache
from model_runtime.config import SAMPLE_RATE, InvalidInput
from model_runtime.kernels.backends import Backend
from model_runtime.layers import LayerNorm, Linear


@dataclass(frozen=True)
class EncoderInput:
    media: bytes  # as in EncodeRequest
    full: bool = False  # Never use the cached tail.


@dataclass(frozen=True)
class EncoderOutput:
    hidden_states: Tensor  # [windows, positions, hidden_size]
    lengths: Sequence[int]  # the positions of its cross slot that each window fills
    exact: bool = True  # False: some of them are not computed, but stand-ins
    time_maps: Tensor | None = None  # [windows, positions, positions]; see ModelSpec

    def select(self, windows: Sequence[int]) -> "EncoderOutput":
        if len(windows) == len(self.lengths):
            return self
        lengths = [self.lengths[i] for i in windows]
        time_maps = None if self.time_maps is None else self.time_maps[list(windows)]
        return EncoderOutput(self.hidden_states[list(windows)], lengths, self.exact, time_maps)


class EncoderModel(Protocol):
    cached_tail: bool

    def blank(self) -> EncoderInput:
        """Returns a window to warm up with."""

    def check(self, window: EncoderInput) -> None:
        """Raises InvalidInput unless the window has the form that this model reads."""

    def encode(self, windows: Sequence[EncoderInput]) -> EncoderOutput:
        """Runs the encoder. It touches no slot."""

    def write(self, encoded: EncoderOutput, slots: Sequence[int]) -> None:
        """Fills one cross slot from each encoded window, as far as its length."""


@dataclass(frozen=True)
class EncoderLayer:
    """A pre-norm transformer layer, with GELU."""

    backend: Backend
    num_heads: int
    self_attn_norm: LayerNorm
    qkv_proj: Linear
    o_proj: Linear
    mlp_norm: LayerNorm
    up_proj: Linear
    down_proj: Linear

    def project(self, x: Tensor) -> Tensor:
        """[windows, positions, hidden_size] -> [windows, positions, 3, heads, head_dim]."""
        qkv = self.qkv_proj(x.flatten(0, 1), norm=self.self_attn_norm)
        return qkv.view(*x.shape[:2], 3, self.num_heads, -1)

    def __call__(self, x: Tensor, tail: Tensor | None = None) -> Tensor:
        """`tail` holds the keys and values of later positions: [positions, 2, heads, head_dim]."""
        qkv = self.project(x)
        keys_values = qkv[:, :, 1:]
        if tail is not None:
            keys_values = torch.cat([keys_values, tail.expand(len(x), *tail.shape)], dim=1)
        attended = self.backend.window_attention(qkv[:, :, 0], *keys_values.unbind(2))
        rows = x.flatten(0, 1)
        rows = self.o_proj(attended.reshape(rows.shape), residual=rows)
        inner = self.up_proj(rows, norm=self.mlp_norm, activation="gelu")
        return self.down_proj(inner, residual=rows).view(x.shape)


@dataclass(frozen=True)
class CrossProjection:
    """The encoder's last norm, and each decoder layer's keys and values of its output."""

    backend: Backend
    norm: LayerNorm | None
    layers: Sequence[Linear]

    def write(self, x: Tensor, kv_cache: KVCache, slots: Sequence[int]) -> None:
        """Fills the first positions of a slot from each window of [windows, positions, hidden]."""
        windows, positions, _ = x.shape
        rows = (self.norm(x) if self.norm else x).flatten(0, 1)
        cross_kv = kv_cache.cross_kv
        for i, (project, layer) in enumerate(zip(self.layers, cross_kv, strict=True)):
            projected = project(rows).view(windows, positions, 2, layer.shape[2], -1)
            for slot, keys_values in zip(slots, projected, strict=True):
                if cross_kv.dtype == torch.int8:  # The backend quantises as it stores.
                    where = torch.full((positions,), slot), torch.arange(positions)
                    self.backend.store(keys_values[:, 0], keys_values[:, 1], cross_kv, i, *where)
                else:
                    layer[:, slot, :, :positions] = keys_values.permute(1, 2, 0, 3)


def check_audio(window: EncoderInput, max_samples: int) -> None:
    if len(window.media) % 4 or len(window.media) > 4 * max_samples:
        seconds = max_samples // SAMPLE_RATE
        raise InvalidInput(f"a window of audio is up to {seconds} s of float32 samples at 16 kHz")
