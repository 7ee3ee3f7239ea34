"""The layers that every model is made of. A kernel backend supplies the int8 linear ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

import torch.nn.functional as F
from torch import Tensor

from model_runtime.devices import Runtime

Activation = Literal["gelu", "relu", "silu"]
_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "relu": F.relu,
    "silu": F.silu,
}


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
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Returns activation(norm(x) @ weight.T + bias) + residual. No row depends on another."""


class FloatLinear:
    def __init__(self, weight: Tensor, bias: Tensor, runtime: Runtime) -> None:
        self._weight = weight.to(runtime.device, runtime.dtype, copy=True)
        self._bias = bias.to(runtime.device, runtime.dtype, copy=True)

    def __call__(
        self,
        x: Tensor,
        *,
        norm: LayerNorm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        y = F.linear(norm(x) if norm else x, self._weight, self._bias)
        return epilogue(y, activation, residual)


def epilogue(y: Tensor, activation: Activation | None, residual: Tensor | None) -> Tensor:
    y = _ACTIVATIONS[activation](y) if activation else y
    return y if residual is None else y + residual
