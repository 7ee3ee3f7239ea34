"""The layers that the families' decoders share. The caller says how to attend."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from model_runtime.config import ModelSpec
from model_runtime.devices import Runtime
from model_runtime.kernels.backends import Backend
from model_runtime.layers import Activation, LayerNorm, Linear
from model_runtime.weights import Weights

# Logits come in whole blocks of this many, with at least one beyond the vocabulary.
VOCAB_BLOCK = 32

# (layer, queries, keys, values) and (layer, queries). All tensors are [rows, heads, head_dim].
AttendSelf = Callable[[int, Tensor, Tensor, Tensor], Tensor]
AttendCross = Callable[[int, Tensor], Tensor]


class DecoderModel(Protocol):
    spec: ModelSpec
    runtime: Runtime
    backend: Backend

    def forward(
        self, tokens: Tensor, positions: Tensor, attend_self: AttendSelf, attend_cross: AttendCross
    ) -> Tensor:
        """[rows] -> hidden states, [rows, hidden_size]."""

    def compute_logits(self, x: Tensor) -> Tensor:
        """[rows, hidden_size] -> float32 [rows, padded_vocab]; -inf beyond the vocabulary."""


# Each of the next three returns x + f(norm(x)), with the norm and the sum fused into its layers.
@dataclass(frozen=True)
class SelfAttention:
    layer: int
    num_heads: int
    qkv_proj: Linear
    o_proj: Linear

    def __call__(self, x: Tensor, attend: AttendSelf, norm: LayerNorm | None = None) -> Tensor:
        qkv = self.qkv_proj(x, norm=norm).unflatten(1, (3, self.num_heads, -1))
        return self.o_proj(attend(self.layer, *qkv.unbind(1)).flatten(1), residual=x)


@dataclass(frozen=True)
class CrossAttention:
    layer: int
    num_heads: int
    q_proj: Linear
    o_proj: Linear

    def __call__(self, x: Tensor, attend: AttendCross, norm: LayerNorm | None = None) -> Tensor:
        queries = self.q_proj(x, norm=norm).unflatten(1, (self.num_heads, -1))
        return self.o_proj(attend(self.layer, queries).flatten(1), residual=x)


@dataclass(frozen=True)
class MLP:
    up_proj: Linear
    down_proj: Linear
    activation: Activation

    def __call__(self, x: Tensor, norm: LayerNorm | None = None) -> Tensor:
        return self.down_proj(self.up_proj(x, norm=norm, activation=self.activation), residual=x)


@dataclass(frozen=True)
class DecoderLayer:
    """A family's `forward` decides whether each norm comes before its sublayer or after."""

    self_attn: SelfAttention
    self_attn_norm: LayerNorm
    cross_attn: CrossAttention
    cross_attn_norm: LayerNorm
    mlp: MLP
    mlp_norm: LayerNorm


@dataclass(frozen=True)
class Embeddings:
    embed_tokens: Tensor  # may have fewer bits than the activations
    embed_positions: Tensor

    def __call__(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x = F.embedding(positions, self.embed_positions)
        return x + F.embedding(tokens, self.embed_tokens).to(x.dtype)


def padded_vocab(spec: ModelSpec) -> int:
    return (spec.vocab_size // VOCAB_BLOCK + 1) * VOCAB_BLOCK


def make_lm_head(spec: ModelSpec, weights: Weights, weight: Tensor, bias: Tensor) -> Linear:
    extra = padded_vocab(spec) - len(weight)
    padded = F.pad(weight, (0, 0, 0, extra)), F.pad(bias, (0, extra), value=-torch.inf)
    return weights.make_linear(*padded)
