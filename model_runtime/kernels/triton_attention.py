"""Attention by slot on a GPU. It reads the pool in place, and only as far as each row has filled.

One program takes one row's head. When that leaves the GPU short of programs, a slot's keys are
split among several, and a second kernel merges their parts.
"""

# Triton compiles these functions from their source, and reads annotations as its own.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

KEYS_PER_BLOCK = 64
# Programs that keep a large GPU's memory busy. Both figures were the best of a sweep on an H200.
_ENOUGH_PROGRAMS = 256


@triton.jit
def store_kernel(
    keys, values, key_cache, value_cache, slots, positions,
    key_stride, value_stride, heads, capacity,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0), tl.program_id(1)
    dims = tl.arange(0, WIDTH)
    inside = dims < HEAD_DIM
    # Slots are int64, and so are the offsets made from them.
    to = ((tl.load(slots + row) * heads + head) * capacity + tl.load(positions + row)) * HEAD_DIM
    key = tl.load(keys + row * key_stride + head * HEAD_DIM + dims, inside)
    value = tl.load(values + row * value_stride + head * HEAD_DIM + dims, inside)
    tl.store(key_cache + to + dims, key, inside)
    tl.store(value_cache + to + dims, value, inside)


@triton.jit
def _load_block(head, start, end, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    at, dims = start + tl.arange(0, BLOCK)[:, None], tl.arange(0, WIDTH)[None, :]
    return tl.load(head + at * HEAD_DIM + dims, (at < end) & (dims < HEAD_DIM), other=0.0)


@triton.jit
def attend_kernel(
    queries, key_cache, value_cache, slots, lengths, out, log_totals,
    query_stride, heads, capacity, scale,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, head, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    dims = tl.arange(0, WIDTH)
    inside = dims < HEAD_DIM
    query = tl.load(queries + row * query_stride + head * HEAD_DIM + dims, inside, other=0.0)
    query = query.to(tl.float32) * scale
    base = (tl.load(slots + row) * heads + head) * capacity * HEAD_DIM
    length = tl.load(lengths + row).to(tl.int32)
    span = tl.cdiv(tl.cdiv(length, BLOCK), tl.num_programs(2)) * BLOCK
    end = tl.minimum((part + 1) * span, length)

    # Each of the block's lanes keeps a softmax of its own, so the loop needs no barrier.
    top = tl.full([BLOCK], -1e30, tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    sums = tl.zeros([BLOCK, WIDTH], tl.float32)
    start, lanes = part * span, tl.arange(0, BLOCK)
    keys = _load_block(key_cache + base, start, end, HEAD_DIM, WIDTH, BLOCK)
    values = _load_block(value_cache + base, start, end, HEAD_DIM, WIDTH, BLOCK)
    while start < end:
        # The next block is on its way while this one is computed.
        next_keys = _load_block(key_cache + base, start + BLOCK, end, HEAD_DIM, WIDTH, BLOCK)
        next_values = _load_block(value_cache + base, start + BLOCK, end, HEAD_DIM, WIDTH, BLOCK)
        scores = tl.sum(keys.to(tl.float32) * query[None, :], axis=1)
        scores = tl.where(start + lanes < end, scores, float("-inf"))
        new_top = tl.maximum(top, scores)
        decay, weights = tl.exp(top - new_top), tl.exp(scores - new_top)
        total = total * decay + weights
        sums = sums * decay[:, None] + weights[:, None] * values.to(tl.float32)
        top, keys, values = new_top, next_keys, next_values
        start += BLOCK

    overall = tl.max(top)
    share = tl.exp(top - overall)
    norm = tl.maximum(tl.sum(total * share), 1e-30)  # A part may lie beyond the row's length.
    index = (row * heads + head) * tl.num_programs(2) + part
    tl.store(out + index * HEAD_DIM + dims, tl.sum(sums * share[:, None], axis=0) / norm, inside)
    if log_totals is not None:
        tl.store(log_totals + index, overall + tl.log(norm))


@triton.jit
def merge_kernel(
    partials, log_totals, out, parts,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    dims = tl.arange(0, WIDTH)
    inside = dims < HEAD_DIM
    real = tl.arange(0, PARTS) < parts
    index = tl.program_id(0) * parts + tl.arange(0, PARTS)
    logs = tl.load(log_totals + index, real, other=float("-inf"))
    weights = tl.exp(logs - tl.max(logs))
    offsets = index[:, None] * HEAD_DIM + dims[None, :]
    values = tl.load(partials + offsets, real[:, None] & inside[None, :], other=0.0)
    merged = tl.sum(values * weights[:, None], axis=0) / tl.sum(weights)
    tl.store(out + tl.program_id(0) * HEAD_DIM + dims, merged, inside)


@torch.library.custom_op("slotstream_triton::store", mutates_args=["kv_cache"])
def store(
    keys: Tensor, values: Tensor, kv_cache: Tensor, layer: int, slots: Tensor, positions: Tensor
) -> None:
    rows, heads, head_dim = keys.shape
    store_kernel[rows, heads](
        *(keys, values, *kv_cache[layer], slots.contiguous(), positions.contiguous()),
        *(_row_stride(keys), _row_stride(values), heads, kv_cache.shape[4]),
        *(head_dim, triton.next_power_of_2(head_dim)),
        num_warps=1,
    )


@torch.library.custom_op("slotstream_triton::attend", mutates_args=())
def attend(
    queries: Tensor, kv_cache: Tensor, layer: int, slots: Tensor, lengths: Tensor, split: bool
) -> Tensor:
    rows, heads, head_dim = queries.shape
    capacity, sizes = kv_cache.shape[4], (head_dim, triton.next_power_of_2(head_dim))
    blocks = triton.cdiv(capacity, KEYS_PER_BLOCK)
    wanted = triton.cdiv(_ENOUGH_PROGRAMS, rows * heads) if split else 1
    parts = triton.cdiv(blocks, triton.cdiv(blocks, wanted))

    out = partials = queries.new_empty(queries.shape)
    log_totals = None
    if parts > 1:
        partials = queries.new_empty((rows, heads, parts, head_dim), dtype=torch.float32)
        log_totals = partials.new_empty((rows, heads, parts))
    attend_kernel[rows, heads, parts](
        *(
            queries,
            *kv_cache[layer],
            slots.contiguous(),
            lengths.contiguous(),
            partials,
            log_totals,
        ),
        *(_row_stride(queries), heads, capacity, head_dim**-0.5),
        *(*sizes, KEYS_PER_BLOCK),
        num_warps=4,
    )
    if parts > 1:
        merge_kernel[(rows * heads,)](
            partials, log_totals, out, parts, *sizes, triton.next_power_of_2(parts), num_warps=1
        )
    return out


@attend.register_fake
def _(queries: Tensor, *_: object) -> Tensor:
    return queries.new_empty(queries.shape)


def _row_stride(x: Tensor) -> int:
    assert x.stride()[1:] == (x.shape[2], 1), "a row's heads must lie side by side"
    return x.stride(0)
