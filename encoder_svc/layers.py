"""What the encoders share: their interface, a transformer layer, and the cross projection."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from cache_daemon.kv_cache import KVCache
from model_runtime.config import SAMPLE_RATE, InvalidInput, ModelSpec
from model_runtime.kernels.backends import Backend
from model_runtime.kernels.plain import Tail
from model_runtime.layers import LayerNorm, Linear

# A pass calls it before each layer, and more urgent work may run meanwhile.
Pause = Callable[[], None]


def no_pause() -> None:
    pass


@dataclass(frozen=True)
class EncoderInput:
    media: bytes  # as in EncodeRequest
    full: bool = False  # Never use the cached tail.


@dataclass(frozen=True)
class WindowShape:
    size: int  # the bytes that the encoder reads: the media, and then zeros
    length: int  # the positions of a cross slot that it fills
    exact: bool = True  # False: some of those are not computed, but stand-ins


@dataclass(frozen=True)
class EncoderOutput:
    hidden_states: Tensor  # [windows, positions, hidden_size]
    time_maps: Tensor | None = None  # [windows, positions, positions]; see ModelSpec


class EncoderModel(Protocol):
    """`forward` and `write` are captured on a GPU, so they may read no tensor on the host."""

    @property
    def spec(self) -> ModelSpec: ...

    cached_tail: bool
    # The sizes to which a GPU pads windows, so that few graphs serve all. The last is a whole one.
    buckets: Sequence[int]

    def blank(self) -> EncoderInput:
        """Returns a window to warm a CPU up with."""

    def measure(self, window: EncoderInput) -> WindowShape:
        """Raises InvalidInput unless the window has the form that this model reads."""

    def forward(
        self, media: Tensor, sizes: Tensor | None, pause: Pause = no_pause
    ) -> EncoderOutput:
        """Encodes uint8 [windows, bytes]. Each fills its size of them, or with None all of them."""

    def write(self, encoded: EncoderOutput, slots: Tensor) -> None:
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

    def __call__(self, x: Tensor, tail: Tail | None = None) -> Tensor:
        """`tail` holds the keys and values of positions beyond those of `x`."""
        queries, keys, values = self.project(x).unbind(2)
        attended = self.backend.window_attention(queries, keys, values, tail)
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

    def write(self, x: Tensor, kv_cache: KVCache, slots: Tensor) -> None:
        """Fills the first positions of a slot from each window of [windows, positions, hidden]."""
        windows, positions, _ = x.shape
        rows = (self.norm(x) if self.norm else x).flatten(0, 1)
        cross_kv = kv_cache.cross_kv
        for i, project in enumerate(self.layers):
            projected = project(rows).view(windows, positions, 2, cross_kv.shape[3], -1)
            if cross_kv.dtype == torch.int8:  # The backend quantises as it stores.
                keys, values = projected.flatten(0, 1).unbind(1)
                where = slots.repeat_interleave(positions), torch.arange(positions).repeat(windows)
                self.backend.store(keys, values, cross_kv, i, *where)
            else:
                entries = projected.permute(2, 0, 3, 1, 4)
                copy_to_slots(cross_kv[i, ..., :positions, :], slots, entries)


def copy_to_slots(part: Tensor, slots: Tensor, entries: Tensor) -> None:
    """Writes into a part of the KV cache, [..., slots, heads, positions, head_dim]."""
    # An indexed copy moves one element at a time, however small.
    part.view(torch.int32)[..., slots, :, :, :] = entries.view(torch.int32)


def count_samples(window: EncoderInput, most: int) -> int:
    if len(window.media) % 4 or len(window.media) > 4 * most:
        seconds = most // SAMPLE_RATE
        raise InvalidInput(f"a window of audio is up to {seconds} s of float32 samples at 16 kHz")
    return len(window.media) // 4


def audio_buckets(window_samples: int) -> list[int]:
    """Returns the sizes in bytes of a sixth of a window, two sixths, and so on."""
    return [4 * window_samples * sixths // 6 for sixths in range(1, 7)]
