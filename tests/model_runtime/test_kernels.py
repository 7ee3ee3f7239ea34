"""One set of tests for every CPU backend. What this processor lacks runs under emulation."""

import contextlib
import subprocess

import pytest
import torch
import torch.nn.functional as F

from model_runtime.devices import CPU_FEATURES, Runtime, cpu_backends, has_avx2
from model_runtime.kernels import native, plain
from model_runtime.kernels.backends import BACKENDS, REFERENCE
from model_runtime.kernels.selftest import check_backend
from model_runtime.layers import LayerNorm
from tests.support.attention import assert_attends_by_slot
from tests.support.emulation import build_driver, emulated_operators

INT8 = Runtime(torch.device("cpu"), "int8")
HAS_VNNI = any("vnni" in name for name in cpu_backends())


@pytest.fixture(scope="module")
def emulators(tmp_path_factory):
    """Makes `native.load` give an emulator for each instruction set that cannot run here."""
    real, started = native.load, {}
    with contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as patch:

        def load(isa):
            if isa in cpu_backends():
                return real(isa)
            if not has_avx2():
                pytest.skip("the emulation needs AVX2")
            if isa not in started:
                folder = tmp_path_factory.mktemp(isa)
                started[isa] = stack.enter_context(emulated_operators(isa, folder))
            return started[isa]

        patch.setattr(native, "load", load)
        yield


@pytest.fixture(params=[name for name in CPU_FEATURES if name != "amx"])
def load_native(request, emulators):
    """AMX's attention and decoder are those of avx512_vnni."""
    torch.manual_seed(0)
    return lambda head_dim=64: BACKENDS[request.param](INT8, head_dim)


@pytest.fixture(params=[*CPU_FEATURES, "torch"])
def layer(request, emulators):
    """Returns (weight, bias) -> (the layer, the weight that it was given)."""
    torch.manual_seed(0)
    make = BACKENDS[request.param](INT8, 64).for_encoder().int8_linear

    def make_layer(weight, bias):
        if request.param == "amx" and not HAS_VNNI:
            # Here oneDNN adds neighbouring products in 16 bits, so leave it one of each pair.
            weight = weight * (torch.arange(weight.shape[1]) % 2 == 0)
        return make(weight, bias), weight

    return make_layer


def error(ours, exact):
    return ((ours - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [(1, 512, 1024), (7, 240, 40), (5, 61, 77), (203, 192, 136), (103, 2690, 72)],
)
def test_int8_follows_float32_with_all_that_is_fused(layer, rows, inputs, outputs):
    bias = torch.randn(outputs)
    linear, weight = layer(torch.randn(outputs, inputs) / inputs**0.5, bias)
    x = (3 * torch.randn(rows, 2 * inputs) + 1)[:, :inputs]
    residual = torch.randn(rows, 2 * outputs)[:, :outputs]
    norm = LayerNorm(torch.rand(inputs) + 0.5, torch.randn(inputs), 1e-5)
    assert error(linear(x), F.linear(x, weight, bias)) < 0.025
    for activation in ("gelu", "relu", "silu"):
        fused = linear(x, norm=norm, activation=activation, residual=residual)
        exact = getattr(F, activation)(F.linear(norm(x), weight, bias))
        assert error(fused - residual, exact) < 0.025


@pytest.mark.parametrize("activation", ["gelu", "relu", "silu"])
def test_activations_are_right_over_their_whole_range(layer, activation):
    bias = torch.cat([torch.linspace(-12, 12, 500), torch.tensor([-1e4, -200, 200, 1e4])])
    linear, _ = layer(torch.zeros(len(bias), 64), bias)
    ours = linear(torch.ones(1, 64), activation=activation)[0]
    torch.testing.assert_close(ours, getattr(F, activation)(bias), atol=1e-4, rtol=1e-4)


def test_no_row_depends_on_another_or_on_how_many_there_are(layer):
    linear, _ = layer(torch.randn(72, 128), torch.randn(72))
    x, norm = torch.randn(101, 128), LayerNorm(torch.rand(128), torch.randn(128), 1e-5)
    x[1] *= 1e6
    x[2], x[100] = 0, torch.nan
    for options in ({}, {"norm": norm, "activation": "relu"}):
        together = linear(x, **options)[:100]
        assert together.isfinite().all()
        parts = x[:100].split([1, 1, 1, 2, 3, 4, 5, 6, 7, 70])
        assert torch.equal(together, torch.cat([linear(part, **options) for part in parts]))


def test_sums_do_not_overflow_when_every_product_is_as_large_as_it_can_be(layer):
    signs = torch.randn(32, 256).sign()
    signs[0], signs[1] = 1, -1
    for count in (1, 2, 4, 5, 16, 64):  # Large values in each block of 64 inputs.
        linear, weight = layer(signs * (torch.arange(256) % 64 < count), torch.zeros(32))
        assert error(linear(weight), weight @ weight.T) < 0.04


@pytest.mark.parametrize("name", ["avx_vnni", "avx512_vnni", "neon"])
def test_activations_keep_eight_bits_where_sums_have_32(emulators, name):
    x = torch.arange(-127.0, 129, 4)[None]  # Seven bits cannot hold these.
    linear = BACKENDS[name](INT8, 64).int8_linear(torch.eye(64), torch.zeros(64))
    torch.testing.assert_close(linear(x), x)


# A score's error grows with the scores, as does that which the int8 layer before gives it.
@pytest.mark.parametrize(("sharpness", "tolerance"), [(0, 0.005), (1, 0.03), (6, 0.06)])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (70, 130), (13, 1500)])
def test_window_attention_follows_float32(load_native, queries, keys, sharpness, tolerance):
    q = sharpness * torch.randn(1, queries, 2, 64)
    k, v = torch.randn(1, keys, 2, 2, 64).unbind(2)
    k += 20 * torch.randn(64)  # What all keys share must not take up their 8 bits.
    v[:, :, 0] = 5  # With even weights, this is the largest sum there can be.
    ours, exact = load_native().window_attention(q, k, v), plain.window_attention(q, k, v)
    assert error(ours, exact) < tolerance
    assert error(ours[:, :, 1], exact[:, :, 1]) < max(tolerance, 0.015)


def test_many_small_weights_beside_a_large_one_are_not_lost(load_native):
    q, k, v = torch.zeros(1, 1, 1, 64), torch.zeros(1, 1500, 1, 64), torch.ones(1, 1500, 1, 64)
    q[..., 0], k[0, 700, 0, 0], v[0, 700] = 8, 7, 0  # One key weighs as much as 1,100 others.
    assert error(load_native().window_attention(q, k, v), plain.window_attention(q, k, v)) < 0.03


@pytest.mark.parametrize("seen", [0, 1, 64, 150, 200])
def test_a_tail_counts_as_further_keys_as_far_as_its_length(load_native, seen):
    backend, q = load_native(), torch.randn(2, 70, 2, 64)
    own, tail = torch.randn(2, 2, 30, 2, 64), torch.randn(2, 200, 2, 64)
    own[0] += 20
    tail[0] += 20 + torch.randn(64) / 2  # Each is packed around its own mean.
    joined = torch.cat([own, tail[:, None, :seen].expand(-1, 2, -1, -1, -1)], dim=2)
    exact = plain.window_attention(q, *joined)
    for each in (backend, REFERENCE):
        ours = each.window_attention(q, *own, plain.Tail(each.pack_tail(*tail), seen))
        assert error(ours, exact) < 0.03


def test_a_length_beyond_the_tail_is_refused(load_native):
    backend, x = load_native(), torch.ones(1, 64, 1, 64)
    with pytest.raises(RuntimeError, match="not that long"):
        backend.window_attention(x, x, x, plain.Tail(backend.pack_tail(x[0], x[0]), 65))


def test_no_query_of_a_window_depends_on_another(load_native):
    attention, (q, k, v) = load_native().window_attention, torch.randn(3, 1, 140, 1, 64)
    apart = torch.cat([attention(part, k, v) for part in q.split([1, 20, 119], dim=1)], dim=1)
    assert torch.equal(attention(q, k, v), apart)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("head_dim", native.SLOT_HEAD_DIMS)
def test_attention_by_slot(load_native, head_dim, dtype):
    backend = load_native(head_dim)
    assert backend.attention == "native"
    sizes = {"rows": 5, "heads": 3, "length": 77, "head_dim": head_dim}
    assert_attends_by_slot(backend, **sizes, dtype=dtype, query_dtype=torch.float32)


@pytest.mark.parametrize("head_dim", native.SLOT_HEAD_DIMS)
@pytest.mark.parametrize("name", [*CPU_FEATURES, "torch"])
def test_an_int8_slot_is_read_only_as_far_as_it_was_written(emulators, name, head_dim):
    torch.manual_seed(0)
    backend = BACKENDS[name](INT8, head_dim)
    # Bytes of -1 are a scale of NaN.
    kv_cache = torch.full((2, 2, 3, 2, 80, head_dim + plain.SCALE_BYTES), -1, dtype=torch.int8)
    queries, written = torch.randn(2, 2, head_dim), torch.randn(2, 70, 2, head_dim)
    written[:, 3] = 0
    backend.store(*written, kv_cache, 1, torch.full((70,), 2), torch.arange(70))
    held = plain.from_cache(kv_cache[1, :, 2, :, :70], torch.float32).transpose(1, 2)
    assert error(held, written) < 0.008
    lengths = [70, 9]
    ours = backend.attend(queries, kv_cache, 1, torch.tensor([2, 2]), torch.tensor(lengths), True)
    for query, row, length in zip(queries, ours, lengths, strict=True):
        exact = plain.window_attention(query[None, None], *held[:, None, :length])
        torch.testing.assert_close(row, exact[0, 0])


@pytest.mark.parametrize(("slot", "length"), [(3, 1), (-1, 1), (0, 0), (0, 9)])
def test_a_slot_or_length_outside_the_cache_is_refused(load_native, slot, length):
    kv_cache, x, backend = torch.zeros(1, 2, 3, 1, 8, 64), torch.ones(1, 1, 64), load_native()
    slots, lengths = torch.tensor([slot]), torch.tensor([length])
    with pytest.raises(RuntimeError, match="no such"):
        backend.attend(x, kv_cache, 0, slots, lengths, False)
    with pytest.raises(RuntimeError, match="no such"):
        backend.store(x, x, kv_cache, 0, slots, lengths - 1)


@pytest.mark.parametrize("head_dim", [32, *native.SLOT_HEAD_DIMS])
def test_the_self_test_passes(load_native, head_dim):
    check_backend(load_native(head_dim), head_dim)


@pytest.mark.parametrize("isa", ["avx_vnni", "avx512_vnni"])
def test_the_x86_kernels_compile_with_their_real_flags(isa, tmp_path):
    if not has_avx2():
        pytest.skip("needs a compiler for x86")
    (driver,) = build_driver(isa, tmp_path, emulate_x86=False)
    assert "vpdpbusd" in subprocess.check_output(["objdump", "-d", driver], text=True)
