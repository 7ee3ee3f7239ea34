"""Attention by slot in plain tensor operations: what the kernels are checked against.

It runs on any device and can be captured, but it gathers a copy of each row's slot.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def store(
    keys: Tensor, values: Tensor, kv_cache: Tensor, layer: int, slots: Tensor, positions: Tensor
) -> None:
    kv_cache[layer, 0][slots, :, positions] = keys.to(kv_cache.dtype)
    kv_cache[layer, 1][slots, :, positions] = values.to(kv_cache.dtype)


def attend(
    queries: Tensor, kv_cache: Tensor, layer: int, slots: Tensor, positions: Tensor | None
) -> Tensor:
    keys_values = kv_cache[layer][:, slots].to(queries.dtype)  # [2, rows, heads, length, head_dim]
    visible = None
    if positions is not None:
        visible = (
            torch.arange(kv_cache.shape[4], device=kv_cache.device)
            <= positions[:, None, None, None]
        )
        # A mask alone would not do: 0 * NaN is NaN.
        keys_values = keys_values.masked_fill(~visible.transpose(2, 3), 0)
    keys, values = keys_values.unbind()
    return F.scaled_dot_product_attention(queries[:, :, None], keys, values, visible)[:, :, 0]
