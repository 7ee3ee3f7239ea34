"""Attention by slot in plain tensor operations: what the kernels are checked against.

It runs on any device and can be captured, but it gathers a copy of each row's slot.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def store(
    keys: Tensor, values: Tensor, pool: Tensor, layer: int, slots: Tensor, positions: Tensor
) -> None:
    pool[layer, 0][slots, :, positions] = keys.to(pool.dtype)
    pool[layer, 1][slots, :, positions] = values.to(pool.dtype)


def attend(
    queries: Tensor, pool: Tensor, layer: int, slots: Tensor, positions: Tensor | None
) -> Tensor:
    keys_values = pool[layer][:, slots].to(queries.dtype)  # [2, rows, heads, length, head_dim]
    visible = None
    if positions is not None:
        visible = torch.arange(pool.shape[4], device=pool.device) <= positions[:, None, None, None]
        # A mask alone would not do: 0 * NaN is NaN.
        keys_values = keys_values.masked_fill(~visible.transpose(2, 3), 0)
    keys, values = keys_values.unbind()
    return F.scaled_dot_product_attention(queries[:, :, None], keys, values, visible)[:, :, 0]
