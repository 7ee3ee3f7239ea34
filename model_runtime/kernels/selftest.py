"""Checks a CPU backend against plain torch at start, on the processor that will run it."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from model_runtime.kernels import plain
from model_runtime.layers import LayerNorm, Linear

if TYPE_CHECKING:
    from model_runtime.kernels.backends import Backend

# Relative errors. 8-bit rounding makes about half of the first.
_INT8_TOLERANCE, _FLOAT_TOLERANCE = 0.05, 2e-3

_Random = Callable[..., Tensor]


class SelfTestError(Exception):
    """A kernel's result is wrong."""


def check_backend(backend: "Backend", head_dim: int) -> None:
    """Raises SelfTestError unless every operator is right, on sizes that leave partial tiles."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    for make in filter(None, (backend.int8_linear, backend.encoder_linear)):
        _check_linear(make, random)
    _check_window(backend, head_dim, random)
    for dtype in (torch.float32, torch.float16, torch.int8):
        _check_slots(backend, head_dim, dtype, random)


def _check_linear(make: Callable[[Tensor, Tensor], Linear], random: _Random) -> None:
    weight, bias = random(136, 330) / 18, random(136)
    x, residual = random(41, 330), random(41, 136)
    norm = LayerNorm(1 + random(330) / 4, random(330) / 4, 1e-5)
    linear = make(weight, bias)
    for rows in (1, 8, len(x)):
        ours = linear(x[:rows], norm=norm, activation="gelu", residual=residual[:rows])
        exact = F.gelu(F.linear(norm(x[:rows]), weight, bias))
        _compare("linear layer", ours - residual[:rows], exact, _INT8_TOLERANCE)


def _check_window(backend: "Backend", head_dim: int, random: _Random) -> None:
    queries, (keys, values) = random(1, 70, 2, head_dim), random(2, 1, 150, 2, head_dim)
    tail = random(2, 100, 2, head_dim)
    ours = backend.window_attention(queries, keys, values, plain.Tail(backend.pack_tail(*tail), 70))
    exact = plain.window_attention(queries, keys, values, plain.Tail(plain.pack_tail(*tail), 70))
    _compare("window attention", ours, exact, _INT8_TOLERANCE)


def _check_slots(backend: "Backend", head_dim: int, dtype: torch.dtype, random: _Random) -> None:
    before = plain.to_cache(random(2, 2, 4, 2, 40, head_dim), dtype)
    queries, keys, values = random(3, 3, 2, head_dim)
    slots, positions = torch.tensor([2, 0, 3]), torch.tensor([39, 0, 17])
    results = []
    for store, attend in ((backend.store, backend.attend), (plain.store, plain.attend)):
        kv_cache = before.clone()
        store(keys, values, kv_cache, 1, slots, positions)
        results.append(attend(queries, kv_cache, 1, slots, positions + 1, False))
    _compare("attention by slot", results[0], results[1], _FLOAT_TOLERANCE)


def _compare(what: str, ours: Tensor, exact: Tensor, tolerance: float) -> None:
    error = ((ours - exact).norm() / exact.norm()).item()
    if not error <= tolerance:
        raise SelfTestError(f"their {what} failed its self-test, differing by {error:.3g}")
