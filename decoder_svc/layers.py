"""The decoder's forward pass, for every family. The caller says how to attend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from model_runtime.config import ModelSpec
from model_runtime.layers import LayerNorm, Linear, make_linear
from model_runtime.weights import Weights

# Logits come in whole blocks of this many, with at least one beyond the vocabulary.
VOCAB_BLOCK = 32

# (layer, queries, keys, values) and (layer, queries). All tensors are [rows, heads, head_dim].
AttendSelf = Callable[[int, Tensor, Tensor, Tensor], Tensor]
AttendCross = Callable[[int, Tensor], Tensor]


@dataclass(frozen=True)
class Sublayer:
    """Two linear layers around attention or GELU, with their norm and residual."""

    norm: LayerNorm
    norm_first: bool
    first: Linear
    second: Linear

    def enter(self, x: Tensor, gelu: bool = False) -> Tensor:
        return self.first(x, norm=self.norm if self.norm_first else None, gelu=gelu)

    def leave(self, x: Tensor, inner: Tensor) -> Tensor:
        x = self.second(inner.flatten(1), residual=x)
        return x if self.norm_first else self.norm(x)


@dataclass(frozen=True)
class DecoderLayer:
    self_attention: Sublayer
    cross_attention: Sublayer
    mlp: Sublayer


@dataclass(frozen=True)
class DecoderModel:
    spec: ModelSpec
    embed_tokens: Tensor
    embed_positions: Tensor
    embedding_norm: LayerNorm | None
    layers: Sequence[DecoderLayer]
    head_transform: Linear | None
    head_norm: LayerNorm
    head: Linear

    def hidden(
        self, tokens: Tensor, positions: Tensor, attend_self: AttendSelf, attend_cross: AttendCross
    ) -> Tensor:
        """[rows] -> [rows, width]."""
        heads = (self.spec.decoder.num_heads, self.spec.decoder.head_dim)
        x = F.embedding(positions, self.embed_positions)
        x = x + F.embedding(tokens, self.embed_tokens).to(x.dtype)
        x = self.embedding_norm(x) if self.embedding_norm else x
        for i, layer in enumerate(self.layers):
            qkv = layer.self_attention.enter(x).unflatten(1, (3, *heads))
            x = layer.self_attention.leave(x, attend_self(i, *qkv.unbind(1)))
            queries = layer.cross_attention.enter(x).unflatten(1, heads)
            x = layer.cross_attention.leave(x, attend_cross(i, queries))
            x = layer.mlp.leave(x, layer.mlp.enter(x, gelu=True))
        return x

    def logits(self, x: Tensor) -> Tensor:
        """[rows, width] -> float32 [rows, padded_vocab]; -inf beyond the vocabulary."""
        x = self.head_transform(x, gelu=True) if self.head_transform else x
        return self.head(x, norm=self.head_norm).float()


def padded_vocab(spec: ModelSpec) -> int:
    return (spec.vocab_size // VOCAB_BLOCK + 1) * VOCAB_BLOCK


def make_head(spec: ModelSpec, weights: Weights, weight: Tensor, bias: Tensor) -> Linear:
    extra = padded_vocab(spec) - len(weight)
    padded = F.pad(weight, (0, 0, 0, extra)), F.pad(bias, (0, extra), value=-torch.inf)
    return make_linear(*padded, weights.runtime)
