"""Attention by slot for a CPU without our kernels: torch's own, on a view of each row's slot."""

import torch
import torch.nn.functional as F
from torch import Tensor

from model_runtime.kernels import reference

store = torch.library.custom_op(
    "slotstream_rows::store", reference.store, mutates_args=["kv_cache"]
)


@torch.library.custom_op("slotstream_rows::attend", mutates_args=())
def attend(
    queries: Tensor, kv_cache: Tensor, layer: int, slots: Tensor, positions: Tensor | None
) -> Tensor:
    lengths = [None] * len(slots) if positions is None else (positions + 1).tolist()
    out = queries.new_empty(queries.shape)
    for row, (slot, length) in enumerate(zip(slots.tolist(), lengths, strict=True)):
        keys, values = kv_cache[layer, :, slot, None, :, :length]
        query = queries[row, None, :, None].to(kv_cache.dtype)
        out[row] = F.scaled_dot_product_attention(query, keys, values)[0, :, 0]
    return out


@attend.register_fake
def _(queries: Tensor, *_: object) -> Tensor:
    return queries.new_empty(queries.shape)
