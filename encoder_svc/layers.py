"""The transformer layer of both encoders, and the projection into cross slots."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from cache_daemon.pool import Pool
from model_runtime.linear import Linear, NativeInt8Linear, Norm


@dataclass(frozen=True)
class EncoderLayer:
    heads: int
    attention_norm: Norm
    qkv: Linear
    out: Linear
    mlp_norm: Norm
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

    norm: Norm
    layers: Sequence[Linear]

    def write(self, x: Tensor, pool: Pool, slots: Sequence[int]) -> None:
        """Fills the first positions of a slot from each window of [windows, positions, width]."""
        windows, positions, _ = x.shape
        rows = self.norm(x).flatten(0, 1)
        for project, layer in zip(self.layers, pool.cross, strict=True):
            projected = project(rows).view(windows, positions, 2, layer.shape[2], -1)
            for slot, keys_values in zip(slots, projected, strict=True):
                layer[:, slot, :, :positions] = keys_values.permute(1, 2, 0, 3)
