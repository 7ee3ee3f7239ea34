"""The kernels in plain torch: the reference that others are checked against, and the fallback."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from model_runtime.layers import Activation, LayerNorm, epilogue

# In an int8 KV cache, each key or value is followed by its scale, a float32.
SCALE_BYTES = 4


class Tail(NamedTuple):
    """Keys and values that windows attend to besides their own."""

    packed: Tensor  # from the backend's `pack_tail`
    length: int  # Only so many, from the first, are seen.


class OneDnnProduct:
    """Quantises [outputs, inputs], and multiplies rows of bytes with it."""

    def __init__(self, weight: Tensor) -> None:
        quantised, scale = _quantise(weight)
        self._packed = torch.ops.onednn.qlinear_prepack(quantised, None)
        self._scale = scale[:, 0]
        self._zeros = torch.zeros(len(weight), dtype=torch.int64)

    def __call__(self, x: Tensor, zero_point: int) -> Tensor:
        product: Tensor = torch.ops.onednn.qlinear_pointwise(
            *(x, 1.0, zero_point),
            *(self._packed, self._scale, self._zeros, None),
            *(1.0, 0, torch.float32),
            *("none", [], ""),
        )
        return product


class OneDnnLinear:
    """oneDNN's int8 product, for machines on which our own kernels cannot be built."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self._product = OneDnnProduct(weight)
        self._bias = bias.to(torch.float32, copy=True)

    def __call__(
        self,
        x: Tensor,
        *,
        norm: LayerNorm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        x = norm(x) if norm else x
        # Scale each row by itself: a shared scale would let one request change another's text.
        # Seven bits, because without VNNI the products of eight would saturate.
        scale = x.abs().amax(dim=1, keepdim=True).clamp(min=1e-30) / 63  # [rows, 1]
        product = self._product((x / scale).add_(64.5).to(torch.uint8), zero_point=64)
        return epilogue(torch.addcmul(self._bias, product, scale), activation, residual)


def to_cache(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns keys or values, [..., head_dim], as a KV cache of that type holds them."""
    if dtype != torch.int8:
        return x.to(dtype)
    quantised, scale = _quantise(x)
    return torch.cat([quantised, scale.flatten().view(torch.int8).view(*x.shape[:-1], -1)], dim=-1)


def from_cache(entries: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the keys or values in a part of the KV cache, as floats of that type."""
    if entries.dtype == torch.int8:
        entries = entries[..., :-SCALE_BYTES] * entries[..., -SCALE_BYTES:].view(torch.float32)
    return entries.to(dtype)


def _quantise(x: Tensor) -> tuple[Tensor, Tensor]:
    x = x.float()
    scale = x.abs().amax(dim=-1, keepdim=True).clamp(min=1e-20) / 127
    return (x / scale).round_().to(torch.int8), scale


def pack_tail(keys: Tensor, values: Tensor) -> Tensor:
    return torch.stack([keys, values])


def window_attention(
    queries: Tensor, keys: Tensor, values: Tensor, tail: Tail | None = None
) -> Tensor:
    if tail is not None:
        shared = tail.packed[:, None, : tail.length].expand(-1, len(keys), -1, -1, -1)
        keys, values = torch.cat([keys, shared[0]], dim=1), torch.cat([values, shared[1]], dim=1)
    queries, keys, values = (x.transpose(1, 2) for x in (queries, keys, values))
    return F.scaled_dot_product_attention(queries, keys, values).transpose(1, 2)


def store(
    keys: Tensor, values: Tensor, kv_cache: Tensor, layer: int, slots: Tensor, positions: Tensor
) -> None:
    kv_cache[layer, 0][slots, :, positions] = to_cache(keys, kv_cache.dtype)
    kv_cache[layer, 1][slots, :, positions] = to_cache(values, kv_cache.dtype)


def attend(
    queries: Tensor, kv_cache: Tensor, layer: int, slots: Tensor, lengths: Tensor, split: bool
) -> Tensor:
    """Runs on any device and can be captured, but gathers a copy of each row's slot."""
    # [2, rows, heads, length, head_dim]
    keys_values = from_cache(kv_cache[layer][:, slots], queries.dtype)
    visible = torch.arange(kv_cache.shape[4], device=kv_cache.device) < lengths[:, None, None, None]
    # A mask alone would not do: 0 * NaN is NaN.
    keys, values = keys_values.masked_fill(~visible.transpose(2, 3), 0).unbind()
    return F.scaled_dot_product_attention(queries[:, :, None], keys, values, visible)[:, :, 0]


# As operators of their own, these two work on the cache in place when the step is compiled.
store_in_place = torch.library.custom_op("slotstream_rows::store", store, mutates_args=["kv_cache"])


@torch.library.custom_op("slotstream_rows::attend", mutates_args=())
def attend_in_place(
    queries: Tensor, kv_cache: Tensor, layer: int, slots: Tensor, lengths: Tensor, split: bool
) -> Tensor:
    out = queries.new_empty(queries.shape)
    dtype = kv_cache.dtype if kv_cache.is_floating_point() else queries.dtype
    for row, (slot, length) in enumerate(zip(slots.tolist(), lengths.tolist(), strict=True)):
        keys, values = from_cache(kv_cache[layer, :, slot, None, :, :length], dtype)
        query = queries[row, None, :, None].to(dtype)
        out[row] = F.scaled_dot_product_attention(query, keys, values)[0, :, 0]
    return out


attend_in_place.register_fake(lambda queries, *_: queries.new_empty(queries.shape))
