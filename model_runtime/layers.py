"""Linear layers, with the normalisation before them and the GELU or residual after them."""

from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from model_runtime.devices import Runtime
from model_runtime.kernels import avx2 as native
from model_runtime.kernels.avx2 import pack_weight


@dataclass(frozen=True)
class LayerNorm:
    weight: Tensor
    bias: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


class Linear(Protocol):
    def __call__(
        self,
        x: Tensor,  # [rows, inputs]
        *,
        norm: LayerNorm | None = None,
        gelu: bool = False,
        residual: Tensor | None = None,
    ) -> Tensor:
        """gelu(norm(x) @ weight.T + bias) + residual. No row depends on another."""


def make_linear(weight: Tensor, bias: Tensor, runtime: Runtime) -> Linear:
    if runtime.precision != "int8":
        return FloatLinear(weight, bias, runtime)
    return NativeInt8Linear(weight, bias) if native.load() else TorchInt8Linear(weight, bias)


class FloatLinear:
    def __init__(self, weight: Tensor, bias: Tensor, runtime: Runtime) -> None:
        self._weight = weight.to(runtime.device, runtime.dtype, copy=True)
        self._bias = bias.to(runtime.device, runtime.dtype, copy=True)

    def __call__(
        self,
        x: Tensor,
        *,
        norm: LayerNorm | None = None,
        gelu: bool = False,
        residual: Tensor | None = None,
    ) -> Tensor:
        return _finish(F.linear(norm(x) if norm else x, self._weight, self._bias), gelu, residual)


class NativeInt8Linear:
    """All of it in one pass of our own kernel; native/linear.h explains the arithmetic."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self._packed, self._scale = pack_weight(weight)
        self._bias = bias.to(torch.float32, copy=True)

    def __call__(
        self,
        x: Tensor,
        *,
        norm: LayerNorm | None = None,
        gelu: bool = False,
        residual: Tensor | None = None,
    ) -> Tensor:
        before = (norm.weight, norm.bias, norm.eps) if norm else (None, None, 0.0)
        y: Tensor = torch.ops.slotstream_cpu.linear.default(
            x, self._packed, self._scale, self._bias, *before, gelu, residual
        )
        return y


class TorchInt8Linear:
    """oneDNN's int8 product, for machines without a C++ compiler."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        weight = weight.float()
        self._scale = weight.abs().amax(dim=1).clamp(min=1e-30) / 127
        quantised = (weight / self._scale[:, None]).round().to(torch.int8)
        self._packed = torch.ops.onednn.qlinear_prepack(quantised, None)
        self._zeros = torch.zeros(len(weight), dtype=torch.int64)
        self._bias = bias.to(torch.float32, copy=True)

    def __call__(
        self,
        x: Tensor,
        *,
        norm: LayerNorm | None = None,
        gelu: bool = False,
        residual: Tensor | None = None,
    ) -> Tensor:
        x = norm(x) if norm else x
        # Scale each row by itself: a shared scale would let one request change another's text.
        # Seven bits, because without VNNI the products of eight would saturate.
        scale = x.abs().amax(dim=1, keepdim=True).clamp(min=1e-30) / 63  # [rows, 1]
        quantised = (x / scale).add_(64.5).to(torch.uint8)
        product = torch.ops.onednn.qlinear_pointwise(
            *(quantised, 1.0, 64),
            *(self._packed, self._scale, self._zeros, None),
            *(1.0, 0, torch.float32),
            *("none", [], ""),
        )
        return _finish(torch.addcmul(self._bias, product, scale), gelu, residual)


def _finish(y: Tensor, gelu: bool, residual: Tensor | None) -> Tensor:
    y = F.gelu(y) if gelu else y
    return y if residual is None else y + residual
