import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from model_runtime.devices import has_avx2
from model_runtime.kernels import avx2
from model_runtime.kernels.plain import OneDnnLinear
from model_runtime.layers import LayerNorm

pytestmark = pytest.mark.skipif(not has_avx2(), reason="needs AVX2")


@pytest.fixture(params=[avx2.Avx2Linear, OneDnnLinear])
def layer(request):
    avx2.load()
    torch.manual_seed(0)
    return request.param


def error(ours, exact):
    return ((ours - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 512, 2048), (7, 240, 40), (131, 1024, 384)]
)
@pytest.mark.parametrize("activation", ["gelu", "relu", "silu"])
def test_int8_follows_float32_with_all_that_is_fused(layer, rows, inputs, outputs, activation):
    weight, bias = torch.randn(outputs, inputs) / inputs**0.5, torch.randn(outputs)
    x, residual = 3 * torch.randn(rows, 2 * inputs)[:, :inputs] + 1, torch.randn(rows, outputs)
    norm = LayerNorm(torch.rand(inputs) + 0.5, torch.randn(inputs), 1e-5)
    linear = layer(weight, bias)
    assert error(linear(x), F.linear(x, weight, bias)) < 0.025
    fused = linear(x, norm=norm, activation=activation, residual=residual)
    assert error(fused - residual, getattr(F, activation)(F.linear(norm(x), weight, bias))) < 0.025


def test_no_row_depends_on_another(layer):
    linear, x = layer(torch.randn(64, 128), torch.randn(64)), torch.randn(70, 128)
    x[1] *= 1e6
    x[2] = 0
    together = linear(x)
    assert together.isfinite().all()
    assert torch.equal(together, torch.cat([linear(row[None]) for row in x]))


def test_sums_do_not_overflow_when_every_product_is_as_large_as_it_can_be(layer):
    signs = torch.randn(32, 256).sign()
    signs[0], signs[1] = 1, -1
    for count in (1, 2, 4, 5, 16, 64):  # Large values in each block of 64 inputs.
        weight = signs * (torch.arange(256) % 64 < count)
        assert error(layer(weight, torch.zeros(32))(weight), weight @ weight.T) < 0.04


@pytest.mark.parametrize("sharpness", [0.0, 1.0, 6.0])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (50, 577), (13, 1500)])
def test_window_attention_follows_float32(queries, keys, sharpness):
    avx2.load()
    torch.manual_seed(0)
    q, (k, v) = sharpness * torch.randn(queries, 3, 64), torch.randn(keys, 2, 3, 64).unbind(1)
    v[:, 0] = 5  # With even weights, this is the largest sum there can be.
    exact = F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, k, v))).transpose(0, 1)
    assert error(torch.ops.slotstream_cpu.window_attention(q, k, v), exact) < 0.005


CHOOSE = """
import torch
from model_runtime.devices import Runtime
from model_runtime.kernels.backends import choose_backend
backend = choose_backend(Runtime(torch.device("cpu"), "int8"), head_dim=64)
print(backend.name, *backend.warnings)
"""


def test_kernels_that_are_already_built_need_no_compiler():
    avx2.load()
    environment = os.environ | {"CXX": "no-such-compiler"}
    chosen = subprocess.check_output([sys.executable, "-c", CHOOSE], env=environment, text=True)
    assert chosen.strip() == "avx2"
