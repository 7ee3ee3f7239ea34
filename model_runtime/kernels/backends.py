"""The table of kernel backends, and the choice among them. No model file knows which one runs."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from torch import Tensor

from model_runtime.devices import CPU_FEATURES, Runtime, has_avx2
from model_runtime.kernels import native, plain
from model_runtime.kernels.selftest import SelfTestError, check_backend
from model_runtime.layers import FloatLinear, Linear

log = logging.getLogger(__name__)

# Both halves may start in one process, and older torch refuses to register an operator twice.
_LOADING = threading.Lock()


class WindowAttention(Protocol):
    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, tail: plain.Tail | None = None
    ) -> Tensor:
        """The encoder's attention. Each tensor is [windows, positions, heads, head_dim]."""


@dataclass(frozen=True)
class Backend:
    """`kv_cache` is one of the KV cache's two tensors, `slots`, `positions` and `lengths` are
    int64 [rows], and a step's queries, keys and values are [rows, heads, head_dim]."""

    name: str
    attention: str  # what GetStats calls its `store` and `attend`
    # (weight, bias): quantises and packs one layer.
    int8_linear: Callable[[Tensor, Tensor], Linear]
    window_attention: WindowAttention
    # (keys, values, kv_cache, layer, slots, positions)
    store: Callable[[Tensor, Tensor, Tensor, int, Tensor, Tensor], None]
    # (queries, kv_cache, layer, slots, lengths, split). What lies beyond a row's length never
    # reaches its result, NaNs included. `split`: the slots are long, and worth dividing up.
    attend: Callable[[Tensor, Tensor, int, Tensor, Tensor, bool], Tensor]
    warnings: tuple[str, ...] = ()  # why a faster backend is not in use
    # Replaces `int8_linear` in encoders, whose layers always have many rows.
    encoder_linear: Callable[[Tensor, Tensor], Linear] | None = None
    # (keys, values), each [positions, heads, head_dim]: as `window_attention` reads a tail.
    pack_tail: Callable[[Tensor, Tensor], Tensor] = plain.pack_tail

    def for_encoder(self) -> "Backend":
        return replace(self, int8_linear=self.encoder_linear or self.int8_linear)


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


def _torch(runtime: Runtime, head_dim: int) -> Backend:
    if has_avx2():
        return _TORCH
    # oneDNN's int8 product is for x86.
    return replace(_TORCH, int8_linear=partial(FloatLinear, runtime=runtime))


def _native(isa: str, runtime: Runtime, head_dim: int) -> Backend:
    with _LOADING:
        ops = native.load(isa)
    backend = replace(_TORCH, name=isa, int8_linear=partial(native.NativeLinear, isa))
    # Its products are in integers, so it is not for the exact path.
    if head_dim == native.WINDOW_HEAD_DIM and runtime.precision == "int8":
        attention, pack = partial(native.window_attention, isa), partial(native.pack_tail, isa)
        backend = replace(backend, window_attention=attention, pack_tail=pack)
    if head_dim in native.SLOT_HEAD_DIMS:
        store, attend = ops.store.default, ops.attend.default
        backend = replace(backend, attention="native", store=store, attend=attend)
    return backend


def _amx(runtime: Runtime, head_dim: int) -> Backend:
    backend = _native("avx512_vnni", runtime, head_dim)
    return replace(backend, name="amx", encoder_linear=partial(native.AmxLinear, backend.name))


# How to load each for a runtime and one size of head. `Runtime.backends` says which may run.
BACKENDS: dict[str, Callable[[Runtime, int], Backend]] = {
    "triton": _triton,
    "amx": _amx,
    "avx512_vnni": partial(_native, "avx512_vnni"),
    "avx_vnni": partial(_native, "avx_vnni"),
    "avx2": partial(_native, "avx2"),
    "neon": partial(_native, "neon"),
    "torch": _torch,
}


def choose_backend(runtime: Runtime, head_dim: int) -> Backend:
    """Returns the runtime's first backend that loads and is right, or else the reference."""
    warnings: list[str] = []
    for name in runtime.backends:
        try:
            backend = BACKENDS[name](runtime, head_dim)
            if name in CPU_FEATURES:  # Triton is checked on the model's own shapes, by the runner.
                check_backend(backend, head_dim)
        except (ImportError, OSError, RuntimeError, SelfTestError) as error:
            warnings.append(f"the {name} kernels are off, so slower ones run: {error}")
            log.warning("SLOW PATH: %s", warnings[-1])
        else:
            log.info("Using the %s kernels", name)
            return replace(backend, warnings=tuple(warnings))
    return replace(REFERENCE, warnings=tuple(warnings))
