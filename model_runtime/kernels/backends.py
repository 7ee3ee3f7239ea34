"""Attention by slot: every row reads its own slot of the pool, up to its own position."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from model_runtime.devices import Runtime
from model_runtime.kernels import avx2 as native
from model_runtime.kernels import reference


@dataclass(frozen=True)
class Attention:
    """`pool` is one of the pool's tensors, `slots` and `positions` are int64 [rows], and the
    others are [rows, heads, head_dim]."""

    name: str
    # (keys, values, pool, layer, slots, positions)
    store: Callable[[Tensor, Tensor, Tensor, int, Tensor, Tensor], None]
    # (queries, pool, layer, slots, positions). With no positions, rows read whole slots.
    # What lies beyond a row's position never reaches its result, NaNs included.
    attend: Callable[[Tensor, Tensor, int, Tensor, Tensor | None], Tensor]


REFERENCE = Attention("reference", reference.store, reference.attend)


def triton_attention() -> Attention:
    from model_runtime.kernels import (
        triton_attention as triton_kernels,  # CPU builds of torch come without Triton.
    )

    return Attention("triton", triton_kernels.store, triton_kernels.attend)


def cpu_attention(runtime: Runtime, head_dim: int) -> Attention:
    if runtime.dtype == torch.float32 and head_dim == 64 and native.load():
        ops = torch.ops.slotstream_cpu
        return Attention("native", ops.store.default, ops.attend.default)
    from model_runtime.kernels import torch_cpu as row_by_row

    return Attention("sdpa", row_by_row.store, row_by_row.attend)
