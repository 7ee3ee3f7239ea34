"""Builds our C++ kernels for one instruction set on first use, and wraps their operators."""

import fcntl
import functools
import hashlib
import logging
import os
import platform
import shutil
import subprocess
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from model_runtime.kernels.plain import OneDnnProduct, Tail
from model_runtime.layers import Activation, LayerNorm
from model_runtime.machine import cache_folder

log = logging.getLogger(__name__)

SOURCES = Path(__file__).parent
_BUILT_IN = SOURCES / "built"
_TORCH = Path(torch.__file__).parent
# Without contraction, a row's result is the same in a tile of any size.
_COMMON_FLAGS = "-std=c++20 -O2 -fno-strict-aliasing -fno-math-errno -ffp-contract=off"
# By the folder that holds its isa.h.
_FLAGS = {
    "avx2": "-mavx2 -mfma -mf16c",
    "avx_vnni": "-mavx2 -mfma -mf16c -mavxvnni",
    "avx512_vnni": "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c",
    # GCC would move loads so far ahead that a tile's sums spill.
    "neon": "-march=armv8.2-a+dotprod -fno-schedule-insns",
}
SLOT_HEAD_DIMS = (64, 96, 128)
WINDOW_HEAD_DIM = 64
_BLOCK = 64  # inputs, or keys
_ACTIVATIONS = {None: 0, "gelu": 1, "relu": 2, "silu": 3}  # as in common/linear.h

Operators = Any  # a namespace of torch.ops, with what common/torch.cpp defines


def compiler() -> str | None:
    """Returns the C++ compiler that torch.compile would use too."""
    return shutil.which(os.environ.get("CXX", "g++"))


def flags(isa: str) -> list[str]:
    """Returns the compiler's options for a file that includes the kernels."""
    folders = [f"-I{SOURCES / folder}" for folder in (isa, "common")]
    return [*_COMMON_FLAGS.split(), *_FLAGS[isa].split(), *folders]


@functools.cache
def load(isa: str) -> Operators:
    """Returns the operators, building them unless the cache has them. Raises OSError."""
    name = _library_name(isa)
    built = (folder / name for folder in (_BUILT_IN, cache_folder(writable=False)))
    torch.ops.load_library(next(filter(Path.exists, built), None) or _build(isa, cache_folder()))
    fake = torch.library.register_fake
    fake(f"slotstream_{isa}::linear", _linear_shape)
    fake(f"slotstream_{isa}::store", lambda *_: None)
    fake(f"slotstream_{isa}::attend", lambda x, *_: x.new_empty(x.shape))
    return getattr(torch.ops, f"slotstream_{isa}")


def build_into_package() -> list[Path]:
    """Builds the libraries of all instruction sets that a processor of this kind may have."""
    on_arm = platform.machine() in ("aarch64", "arm64")
    return [_build(isa, _BUILT_IN) for isa in _FLAGS if (isa == "neon") == on_arm]


def _library_name(isa: str) -> str:
    sources = sorted([*SOURCES.glob("*/*.h"), *SOURCES.glob("*/*.cpp")])
    recipe = repr([_COMMON_FLAGS, _FLAGS[isa], [source.read_bytes() for source in sources]])
    return f"{isa}-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so"


def _build(isa: str, folder: Path) -> Path:
    if (library := folder / _library_name(isa)).exists():
        return library
    if (cxx := compiler()) is None:
        raise OSError("no C++ compiler was found to build them")
    library.parent.mkdir(parents=True, exist_ok=True)
    with (library.parent / "kernels.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # The encoder and the decoder start together.
        if not library.exists():
            log.info("Building the %s kernels, once for this machine", isa)
            unfinished = library.with_suffix(".part")
            # Hidden, so that the libraries of two instruction sets share no inline function.
            command = [cxx, *flags(isa), "-shared", "-fPIC", "-fvisibility=hidden"]
            command += [f"-DLIBRARY=slotstream_{isa}", f"-I{_TORCH}/include"]
            command += [str(SOURCES / "common" / "torch.cpp"), f"-L{_TORCH}/lib", "-ltorch_cpu"]
            built = subprocess.run([*command, "-o", unfinished], capture_output=True, text=True)
            if built.returncode:
                raise OSError(f"they did not build: {built.stderr[:500]}")
            unfinished.rename(library)
    return library


def _linear_shape(x: Tensor, packed: Tensor, outputs: int, *_: object) -> Tensor:
    return x.new_empty(x.shape[0], outputs)


def pack_tail(isa: str, keys: Tensor, values: Tensor) -> Tensor:
    ops = load(isa)
    *_, block_bytes = ops.layout()
    tail = torch.empty(keys.shape[1], -(-len(keys) // _BLOCK), block_bytes, dtype=torch.int8)
    ops.pack_tail.default(keys, values, tail)
    return tail


def window_attention(
    isa: str, queries: Tensor, keys: Tensor, values: Tensor, tail: Tail | None = None
) -> Tensor:
    attend, shared = load(isa).window_attention.default, tail or (None, 0)
    each = [attend(*window, *shared) for window in zip(queries, keys, values, strict=True)]
    return each[0][None] if len(each) == 1 else torch.stack(each)


class NativeLinear:
    """All of a layer in one pass of our own kernel; common/linear.h explains the arithmetic."""

    def __init__(self, isa: str, weight: Tensor, bias: Tensor) -> None:
        ops = load(isa)
        panel, group, _ = ops.layout()
        self._outputs, inputs = weight.shape
        # As `panel_words` there. One tensor holds it all, since each costs a step's calls time.
        words = -(-inputs // group) + -(-inputs // _BLOCK) * _BLOCK // 4 + 2
        self._packed = torch.zeros(-(-self._outputs // panel), words, 4 * panel, dtype=torch.int8)
        # In parts, so that a large float16 layer is never whole in float32.
        parts = weight.split(32 * panel), bias.split(32 * panel), self._packed.split(32)
        for weights, biases, packed in zip(*parts, strict=True):
            ops.pack.default(weights.float().contiguous(), biases.float().contiguous(), packed)
        self._linear = ops.linear.default

    def __call__(
        self,
        x: Tensor,
        *,
        norm: LayerNorm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        after = _ACTIVATIONS[activation], residual
        y: Tensor = self._linear(x, self._packed, self._outputs, *_norm(norm), *after)
        return y


class AmxLinear:
    """oneDNN's product, which uses AMX, between our own quantisation and epilogue.

    AMX sums a whole row before it can scale, so a row has one scale, not one for each block.
    """

    def __init__(self, isa: str, weight: Tensor, bias: Tensor) -> None:
        self._ops = load(isa)
        self._product = OneDnnProduct(F.pad(weight, (0, -weight.shape[1] % _BLOCK)))
        self._bias = bias.to(torch.float32, copy=True)

    def __call__(
        self,
        x: Tensor,
        *,
        norm: LayerNorm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        quantised, scales = self._ops.quantize_rows.default(x, *_norm(norm))
        # oneDNN generates code for each number of rows, so keep those few.
        y = self._product(F.pad(quantised, (0, 0, 0, -len(x) % 32)), zero_point=128)[: len(x)]
        self._ops.finish_rows.default(y, scales, self._bias, _ACTIVATIONS[activation], residual)
        return y


def _norm(norm: LayerNorm | None) -> tuple[Tensor | None, Tensor | None, float]:
    return (norm.weight, norm.bias, norm.eps) if norm else (None, None, 0.0)
