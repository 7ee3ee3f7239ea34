"""The kernels in plain torch: the reference that others are checked against, and the fallback."""

import torch
import torch.nn.functional as F
from torch import Tensor

from model_runtime.layers import Activation, LayerNorm, epilogue


class OneDnnLinear:
    """oneDNN's int8 product, for machines on which our own kernels cannot be built."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        weight = weight.float()
        self._scale = weight.abs().amax(dim=1).clamp(min=1e-30) / 127
        quantised = (weight / self._scale[:, None]).round().to(torch.int8)
        self._packed = torch.ops.onednn.qlinear_prepack(quantised, None)
        self._zeros = torch.zeros(len(weight), dtype=torch.int64)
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
        quantised = (x / scale).add_(64.5).to(torch.uint8)
        product = torch.ops.onednn.qlinear_pointwise(
            *(quantised, 1.0, 64),
            *(self._packed, self._scale, self._zeros, None),
            *(1.0, 0, torch.float32),
            *("none", [], ""),
        )
        return epilogue(torch.addcmul(self._bias, product, scale), activation, residual)


def window_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    queries, keys, values = (x.transpose(1, 2) for x in (queries, keys, values))
    return F.scaled_dot_product_attention(queries, keys, values).transpose(1, 2)


def store(
    keys: Tensor, values: Tensor, kv_cache: Tensor, layer: int, slots: Tensor, positions: Tensor
) -> None:
    kv_cache[layer, 0][slots, :, positions] = keys.to(kv_cache.dtype)
    kv_cache[layer, 1][slots, :, positions] = values.to(kv_cache.dtype)


def attend(
    queries: Tensor, kv_cache: Tensor, layer: int, slots: Tensor, lengths: Tensor, split: bool
) -> Tensor:
    """Runs on any device and can be captured, but gathers a copy of each row's slot."""
    keys_values = kv_cache[layer][:, slots].to(queries.dtype)  # [2, rows, heads, length, head_dim]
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
    for row, (slot, length) in enumerate(zip(slots.tolist(), lengths.tolist(), strict=True)):
        keys, values = kv_cache[layer, :, slot, None, :, :length]
        query = queries[row, None, :, None].to(kv_cache.dtype)
        out[row] = F.scaled_dot_product_attention(query, keys, values)[0, :, 0]
    return out


attend_in_place.register_fake(lambda queries, *_: queries.new_empty(queries.shape))
