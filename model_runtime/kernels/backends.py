"""The table of kernel backends, and the choice among them. No model file knows which one runs."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from model_runtime.devices import Runtime, has_avx2
from model_runtime.kernels import avx2, plain
from model_runtime.layers import Linear

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Backend:
    """`kv_cache` is one of the KV cache's two tensors, `slots`, `positions` and `lengths` are
    int64 [rows], and a step's queries, keys and values are [rows, heads, head_dim]."""

    name: str
    attention: str  # what GetStats calls its `store` and `attend`
    # (weight, bias): quantises and packs one layer.
    int8_linear: Callable[[Tensor, Tensor], Linear]
    # The encoder's (queries, keys, values), each [windows, positions, heads, head_dim].
    window_attention: Callable[[Tensor, Tensor, Tensor], Tensor]
    # (keys, values, kv_cache, layer, slots, positions)
    store: Callable[[Tensor, Tensor, Tensor, int, Tensor, Tensor], None]
    # (queries, kv_cache, layer, slots, lengths, split). What lies beyond a row's length never
    # reaches its result, NaNs included. `split`: the slots are long, and worth dividing up.
    attend: Callable[[Tensor, Tensor, int, Tensor, Tensor, bool], Tensor]
    warnings: tuple[str, ...] = ()  # why a faster backend is not in use


REFERENCE = Backend(
    "reference", "reference", plain.OneDnnLinear, plain.window_attention, plain.store, plain.attend
)
_TORCH = replace(
    REFERENCE,
    name="torch",
    attention="sdpa",
    store=plain.store_in_place,
    attend=plain.attend_in_place,
)


def _triton(runtime: Runtime, head_dim: int) -> Backend:
    from model_runtime.kernels.triton_attention import attend, store  # CPU builds lack Triton.

    return replace(REFERENCE, name="triton", attention="triton", store=store, attend=attend)


def _avx2(runtime: Runtime, head_dim: int) -> Backend:
    avx2.load()
    backend = replace(_TORCH, name="avx2", int8_linear=avx2.Avx2Linear)
    if head_dim != avx2.HEAD_DIM:
        return backend
    if runtime.precision == "int8":  # Its sums are integers, so it is not for the exact path.
        backend = replace(backend, window_attention=avx2.window_attention)
    ops = torch.ops.slotstream_cpu
    return replace(backend, attention="native", store=ops.store.default, attend=ops.attend.default)


# By name, fastest first: whether it suits a runtime, and how to load it for one size of head.
BACKENDS: dict[str, tuple[Callable[[Runtime], bool], Callable[[Runtime, int], Backend]]] = {
    "triton": (lambda runtime: runtime.is_cuda, _triton),
    "avx2": (lambda runtime: runtime.dtype == torch.float32 and _is_avx2(runtime), _avx2),
    "torch": (lambda runtime: runtime.device.type == "cpu", lambda *_: _TORCH),
}


def choose_backend(runtime: Runtime, head_dim: int) -> Backend:
    """Returns the first backend that suits the runtime and loads, or else the reference."""
    warnings: list[str] = []
    for name, (suits, load) in BACKENDS.items():
        try:
            if suits(runtime):
                return replace(load(runtime, head_dim), warnings=tuple(warnings))
        except (ImportError, OSError) as error:
            warnings.append(f"the {name} kernels are off, so slower ones run: {error}")
            log.warning("SLOW PATH: %s", warnings[-1])
    return replace(REFERENCE, warnings=tuple(warnings))


def _is_avx2(runtime: Runtime) -> bool:
    return runtime.device.type == "cpu" and has_avx2()
