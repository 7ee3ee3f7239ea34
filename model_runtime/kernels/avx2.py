"""The AVX2 kernels, built on first use and registered as `torch.ops.slotstream_cpu`."""

import fcntl
import functools
import hashlib
import logging
import os
import shutil
import subprocess
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from model_runtime.layers import Activation, LayerNorm, epilogue

log = logging.getLogger(__name__)

_HERE = Path(__file__).parent
_TORCH = Path(torch.__file__).parent
_FLAGS = "-std=c++20 -O2 -fno-strict-aliasing -mavx2 -mfma -mf16c -fopenmp -shared -fPIC"

HEAD_DIM = 64
_PANEL = 16  # outputs
_BLOCK = 64  # inputs
_ZERO_POINT = 64  # of activations
# The longest that a lane's 32 weights may be, as a vector, less the most that rounding adds.
_LANE_NORM = 240 - 0.5 * 32**0.5


def compiler() -> str | None:
    """The C++ compiler that torch.compile would use too."""
    return shutil.which(os.environ.get("CXX", "g++"))


def cache_folder() -> Path:
    """Holds what was compiled. All of it can be deleted."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "slotstream"


@functools.cache
def load() -> None:
    """Registers the operators, building them unless the cache has them. Raises OSError."""
    sources = sorted([*_HERE.glob("*.h"), *_HERE.glob("*.cpp")])
    recipe = repr([torch.__version__, _FLAGS, [source.read_bytes() for source in sources]])
    library = cache_folder() / f"kernels-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so"
    if not library.exists():
        _build(library)
    torch.ops.load_library(library)
    torch.library.register_fake("slotstream_cpu::linear", _linear_shape)
    torch.library.register_fake("slotstream_cpu::store", lambda *_: None)
    torch.library.register_fake("slotstream_cpu::attend", lambda x, *_: x.new_empty(x.shape))


def _build(library: Path) -> None:
    if (cxx := compiler()) is None:
        raise OSError("no C++ compiler was found to build them")
    library.parent.mkdir(parents=True, exist_ok=True)
    with (library.parent / "kernels.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # The encoder and the decoder start together.
        if not library.exists():
            log.info("Building the CPU kernels, once for this machine")
            unfinished = library.with_suffix(".part")
            command = [cxx, *_FLAGS.split(), f"-I{_TORCH}/include", str(_HERE / "ops.cpp")]
            command += [f"-L{_TORCH}/lib", "-lc10", "-ltorch_cpu", "-o", str(unfinished)]
            built = subprocess.run(command, capture_output=True, text=True)
            if built.returncode:
                raise OSError(f"they did not build: {built.stderr[:500]}")
            unfinished.rename(library)


def _linear_shape(x: Tensor, packed: Tensor, scale: Tensor, bias: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape[0], bias.shape[0])


def window_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    each = list(map(torch.ops.slotstream_cpu.window_attention, queries, keys, values))
    return each[0][None] if len(each) == 1 else torch.stack(each)


class Avx2Linear:
    """All of it in one pass of our own kernel; linear.h explains the arithmetic."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self._packed, self._scale = pack_weight(weight)
        self._bias = bias.to(torch.float32, copy=True)

    def __call__(
        self,
        x: Tensor,
        *,
        norm: LayerNorm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        if activation not in (None, "gelu"):
            return epilogue(self(x, norm=norm), activation, residual)
        before = (norm.weight, norm.bias, norm.eps) if norm else (None, None, 0.0)
        y: Tensor = torch.ops.slotstream_cpu.linear.default(
            x, self._packed, self._scale, self._bias, *before, activation == "gelu", residual
        )
        return y


def pack_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[outputs, inputs] -> int8 [panels, blocks, 17, 64], and a scale for each output."""
    packed, scales = zip(*map(_pack, weight.split(32 * _PANEL)), strict=True)
    return torch.cat(packed), torch.cat(scales)


def _pack(weight: Tensor) -> tuple[Tensor, Tensor]:
    weight = F.pad(weight.float(), (0, -weight.shape[1] % _BLOCK, 0, -len(weight) % _PANEL))
    outputs, blocks = len(weight), weight.shape[1] // _BLOCK
    in_lane = torch.arange(_BLOCK)[:, None] // 2 % 2 == torch.arange(2)  # [input, lane]

    def lane_sums(values: Tensor) -> Tensor:
        return values.view(outputs, blocks, _BLOCK) @ in_lane.float()

    longest = lane_sums(weight.square()).amax(dim=(1, 2)).sqrt()
    scale = torch.maximum(weight.abs().amax(dim=1) / 127, longest / _LANE_NORM).clamp(min=1e-30)
    quantised = (weight / scale[:, None]).round_()
    # What each lane starts from, so that the zero point cancels. It may wrap, as the lane does.
    start = (lane_sums(quantised) * -_ZERO_POINT).to(torch.int32).to(torch.int16)
    # Each output's 4 bytes of start, then its 16 steps of 4 weights.
    words = torch.cat(
        [start.view(torch.int32), quantised.to(torch.int8).view(torch.int32).view(-1, blocks, 16)],
        dim=2,
    )
    panels = words.view(-1, _PANEL, blocks, 17).permute(0, 2, 3, 1).contiguous()
    return panels.view(torch.int8), scale
