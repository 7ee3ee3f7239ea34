import pytest
import torch

from model_runtime.kernels.backends import REFERENCE
from tests.support.attention import assert_attends_by_slot, triton_backend

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("rows", "heads", "length", "head_dim"),
    [(1, 20, 1500, 64), (5, 12, 577, 64), (32, 20, 448, 64), (3, 8, 512, 96)],
)
def test_the_kernel_attends_by_slot(rows, heads, length, head_dim, dtype):
    sizes = {"rows": rows, "heads": heads, "length": length, "head_dim": head_dim}
    assert_attends_by_slot(triton_backend(), **sizes, dtype=dtype, device="cuda")


def test_the_kernel_reaches_slots_beyond_32_bit_offsets():
    kv_cache = torch.empty((1, 2, 1200, 20, 1500, 64), dtype=torch.float16, device="cuda")
    assert kv_cache[0, 0].numel() > 2**31
    kv_cache[:, :, -1].normal_()
    slots, positions = torch.tensor([[1199], [1499]], device="cuda")
    queries, keys, values = torch.randn(3, 1, 20, 64, dtype=torch.float16, device="cuda")
    triton_backend().store(keys, values, kv_cache, 0, slots, positions)
    assert torch.equal(kv_cache[0, 1, -1, :, -1], values[0])
    torch.testing.assert_close(
        triton_backend().attend(queries, kv_cache, 0, slots, positions + 1, True),
        REFERENCE.attend(queries, kv_cache, 0, slots, positions + 1, True),
        atol=1e-2,
        rtol=0,
    )
