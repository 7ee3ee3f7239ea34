"""What the encoders share: their interface, a transformer layer, and the cross projection."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from cache_daemon.kv_cache import KVCache
from model_runtime.layers import LayerNorm, Linear, NativeInt8Linear


@dataclass(frozen=True)
class EncoderInput:
    media: bytes  # as in EncodeRequest
    full: bool = False  # Never use the cached tail.


class Encoder(Protocol):
    cached_tail: bool

    def blank(self) -> EncoderInput:
        """A window to warm up with."""

    def check(self, window: EncoderInput) -> None:
        """Raises InvalidInput unless the window has the form that this model reads."""

    def encode(self, windows: Sequence[EncoderInput]) -> Tensor:
        """[windows, positions, width]; fewer positions than a slot has, if the tail is used."""

    def write(self, encoded: Tensor, slots: Sequence[int]) -> None:
        """Fills one whole cross slot from each encoded window."""


@dataclass(frozen=True)
class EncoderLayer:
    heads: int
    attention_norm: LayerNorm
    qkv: Linear
    out: Linear
    mlp_norm: LayerNorm
    up: Linear
    down: Linear

    def project(self, x: Tensor) -> Tensor:
        """[windows, positions, width] -> [windows, positions, 3, heads, head_dim]."""
        return self.qkv(x.flatten(0, 1), norm=self.attention_norm).view(
            *x.shape[:2], 3, self.heads, -1
        )

    def __call__(self, x: Tensor, tail: Tensor | None = None) -> Tensor:
        """`tail` holds the keys and values of later positions: [positions, 2, heads, head_dim]."""
        qkv = self.project(x)
        keys_values = qkv[:, :, 1:]
        if tail is not None:
            keys_values = torch.cat([keys_values, tail.expand(len(x), *tail.shape)], dim=1)
        attended = self._attend(qkv[:, :, 0], *keys_values.unbind(2))
        rows = x.flatten(0, 1)
        rows = self.out(attended.reshape(rows.shape), residual=rows)
        return self.down(self.up(rows, norm=self.mlp_norm, gelu=True), residual=rows).view(x.shape)

    def _attend(self, *qkv: Tensor) -> Tensor:
        # Each is [windows, positions, heads, head_dim], like the result.
        windows, _, _, head_dim = qkv[0].shape
        if isinstance(self.qkv, NativeInt8Linear) and windows == 1 and head_dim == 64:
            attended: Tensor = torch.ops.slotstream_cpu.window_attention(*(x[0] for x in qkv))
            return attended[None]
        queries, keys, values = (x.transpose(1, 2) for x in qkv)
        return F.scaled_dot_product_attention(queries, keys, values).transpose(1, 2)


@dataclass(frozen=True)
class CrossProjection:
    """The encoder's last norm, and each decoder layer's keys and values of its output."""

    norm: LayerNorm
    layers: Sequence[Linear]

    def write(self, x: Tensor, kv_cache: KVCache, slots: Sequence[int]) -> None:
        """Fills the first positions of a slot from each window of [windows, positions, width]."""
        windows, positions, _ = x.shape
        rows = self.norm(x).flatten(0, 1)
        for project, layer in zip(self.layers, kv_cache.cross_kv, strict=True):
            projected = project(rows).view(windows, positions, 2, layer.shape[2], -1)
            for slot, keys_values in zip(slots, projected, strict=True):
                layer[:, slot, :, :positions] = keys_values.permute(1, 2, 0, 3)
