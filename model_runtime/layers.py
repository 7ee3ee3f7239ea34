"""The layers that every model is made of. A kernel backend supplies the int8 linear ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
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


class OpaqueLayerNorm(LayerNorm):
    """A norm that torch.compile may not rewrite, for the input of an int8 layer.

    A compiled norm rounds its last bit differently, and differently on each processor. Quantising
    turns that into a whole step of some activation, and a few layers turn that into other logits.
    """

    def __call__(self, x: Tensor) -> Tensor:
        y: Tensor = torch.ops.slotstream.layer_norm.default(x, self.weight, self.bias, self.eps)
        return y


_OPS = torch.library.Library("slotstream", "FRAGMENT")
_OPS.define("layer_norm(Tensor x, Tensor weight, Tensor bias, float eps) -> Tensor")
_OPS.impl("layer_norm", lambda x, *norm: torch.layer_norm(x, x.shape[-1:], *norm), "CPU")
torch.library.register_fake("slotstream::layer_norm", lambda x, *_: x.new_empty(x.shape))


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
