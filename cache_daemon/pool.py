"""The keys and values of every slot, in two tensors that never move."""

import hashlib
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from model_runtime.spec import ModelSpec

if TYPE_CHECKING:
    from transformers import EncoderDecoderCache

_MARK_LENGTH = 8
_MARK_OWNERS = ("daemon", "encoder", "decoder")


@dataclass(frozen=True)
class Layout:
    # Both are (layers, keys and values, slots, heads, positions, head_dim). The last slot of each
    # is the scratch slot, which is never leased.
    cross_shape: tuple[int, ...]
    self_shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, spec: ModelSpec, dtype: torch.dtype, cross_slots: int, self_slots: int) -> Self:
        layers, heads, head_dim = spec.decoder.layers, spec.decoder.heads, spec.decoder.head_dim
        return cls(
            (layers, 2, cross_slots + 1, heads, spec.window_positions, head_dim),
            (layers, 2, self_slots + 1, heads, spec.max_tokens, head_dim),
            dtype,
        )

    @property
    def cross_slots(self) -> int:
        return self.cross_shape[2] - 1

    @property
    def self_slots(self) -> int:
        return self.self_shape[2] - 1

    @property
    def cross_bytes(self) -> int:
        return self.bytes_of(self.cross_shape) // self.cross_shape[2]

    @property
    def self_bytes(self) -> int:
        return self.bytes_of(self.self_shape) // self.self_shape[2]

    @property
    def total_bytes(self) -> int:
        return self.bytes_of(self.cross_shape) + self.bytes_of(self.self_shape)

    def bytes_of(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Pool:
    cross: Tensor
    selves: Tensor

    @classmethod
    def allocate(cls, layout: Layout, device: torch.device) -> Self:
        return cls(
            torch.zeros(layout.cross_shape, dtype=layout.dtype, device=device),
            torch.zeros(layout.self_shape, dtype=layout.dtype, device=device),
        )

    @property
    def scratch_cross(self) -> int:
        return self.cross.shape[2] - 1

    @property
    def scratch_self(self) -> int:
        return self.selves.shape[2] - 1

    def as_cache(self, cross_slots: slice, self_slots: slice, length: int) -> "EncoderDecoderCache":
        """These slots as transformers' static cache, with `length` tokens in it. No copy."""
        from transformers import Cache, EncoderDecoderCache, StaticLayer  # Seconds to import.

        def wrap(tensor: Tensor, filled: int) -> Cache:
            layers = [StaticLayer(max_cache_len=tensor.shape[4]) for _ in tensor]
            for layer, (keys, values) in zip(layers, tensor, strict=True):
                layer.lazy_initialization(keys[:0], values[:0])
                layer.keys, layer.values, layer.batch_size = keys, values, len(keys)
                layer.cumulative_length += filled
            return Cache(layers=list(layers))

        return EncoderDecoderCache(
            wrap(self.selves[:, :, self_slots], length),
            wrap(self.cross[:, :, cross_slots], self.cross.shape[4]),
        )

    def leave_mark(self, owner: str, epoch: str) -> None:
        """Writes a value by which other processes can tell that they see the same memory."""
        self._mark_place(owner).copy_(_mark(owner, epoch))

    def has_mark(self, owner: str, epoch: str) -> bool:
        return torch.equal(self._mark_place(owner).float().cpu(), _mark(owner, epoch))

    def _mark_place(self, owner: str) -> Tensor:
        # The end of the scratch slot, which spare rows and warm-up never reach.
        return self.selves[
            0, 0, self.scratch_self, 0, -1 - _MARK_OWNERS.index(owner), :_MARK_LENGTH
        ]


def _mark(owner: str, epoch: str) -> Tensor:
    # Bytes are exact in every float format that we use.
    digest = hashlib.sha256(f"{owner} {epoch}".encode()).digest()
    return torch.tensor(list(digest[:_MARK_LENGTH]), dtype=torch.float32)
