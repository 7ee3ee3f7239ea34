"""One check for every implementation of attention by slot."""

import torch

from model_runtime.devices import Runtime
from model_runtime.kernels.backends import choose_backend


def triton_backend():
    backend = choose_backend(Runtime(torch.device("cuda"), "float16"), head_dim=64)
    assert backend.name == "triton"
    return backend


def assert_attends_by_slot(attention, *, rows, heads, length, dtype, device="cpu", **sizes):
    """Against float64, on a pool in which all that a row may not read is NaN."""
    head_dim, query_dtype = sizes.get("head_dim", 64), sizes.get("query_dtype", dtype)
    torch.manual_seed(rows)
    kv_cache = torch.full((2, 2, rows + 2, heads, length, head_dim), torch.nan, dtype=dtype)
    slots = torch.randperm(rows + 2)[:rows]
    positions = torch.tensor([length - 1, 0, *torch.randint(length, (rows,)).tolist()][:rows])
    for slot, position in zip(slots, positions, strict=True):
        kv_cache[1, :, slot, :, :position].normal_()
    qkv = (2 * torch.randn(rows, 3, heads, head_dim)).to(device, query_dtype)
    (queries, keys, values), expected_pool = qkv.unbind(1), kv_cache.clone()
    for row, (slot, position) in enumerate(zip(slots, positions, strict=True)):
        expected_pool[1, :, slot, :, position] = qkv[row, 1:]

    def exact(kv_cache, ends):
        out = []
        for query, slot, end in zip(queries.double().cpu(), slots, ends, strict=True):
            keys, values = kv_cache[1, :, slot, :, :end].double().cpu()
            out.append((query[:, None] @ keys.mT / head_dim**0.5).softmax(dim=2) @ values)
        return torch.stack(out)[:, :, 0]

    def close(ours, theirs):
        tolerance = {torch.float32: 2e-5, torch.float16: 1e-2, torch.bfloat16: 6e-2}[dtype]
        torch.testing.assert_close(ours.double().cpu(), theirs, atol=tolerance, rtol=0)

    kv_cache, where = kv_cache.to(device), (slots.to(device), positions.to(device))
    attention.store(keys, values, kv_cache, 1, *where)
    torch.testing.assert_close(kv_cache.cpu(), expected_pool, atol=0, rtol=0, equal_nan=True)
    for split in (False, True):
        ours = attention.attend(queries, kv_cache, 1, where[0], where[1] + 1, split)
        close(ours, exact(kv_cache, positions + 1))
