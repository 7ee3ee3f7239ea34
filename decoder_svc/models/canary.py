"""Canary's decoder: pre-norm layers with ReLU, sinusoidal positions, and a head with a bias."""

import math

import torch
from torch import Tensor

from decoder_svc import layers
from model_runtime.config import ModelSpec
from model_runtime.weights import Weights


class CanaryDecoder:
    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        self.spec, self.runtime, self.backend = spec, weights.runtime, weights.backend
        runtime, eps = weights.runtime, spec.decoder.layer_norm_eps
        tokens = "model.decoder.embed_tokens.weight"
        self.embeddings = layers.Embeddings(
            weights.tensor(tokens, runtime.cache_dtype),
            _sinusoids(spec).to(runtime.device, runtime.dtype),
        )
        self.embedding_norm = weights.norm("model.decoder.embedding_layernorm", eps)
        self.layers = [_layer(spec, weights, i) for i in range(spec.decoder.num_layers)]
        self.norm = weights.norm("model.decoder.norm", eps)
        head = weights.raw("proj_out.weight", tokens), weights.raw("proj_out.bias")
        self.lm_head = layers.make_lm_head(spec, weights, *head)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend_self: layers.AttendSelf,
        attend_cross: layers.AttendCross,
    ) -> Tensor:
        x = self.embedding_norm(self.embeddings(tokens, positions))
        for layer in self.layers:
            x = layer.self_attn(x, attend_self, layer.self_attn_norm)
            x = layer.cross_attn(x, attend_cross, layer.cross_attn_norm)
            x = layer.mlp(x, layer.mlp_norm)
        return x

    def compute_logits(self, x: Tensor) -> Tensor:
        return self.lm_head(x, norm=self.norm).float()


def _sinusoids(spec: ModelSpec) -> Tensor:
    """Returns [positions, hidden_size]: all the sines, then all the cosines."""
    width = spec.decoder.hidden_size
    frequencies = 10_000 ** -(torch.arange(0, width, 2) / width)
    angles = torch.arange(spec.max_target_positions)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=1) / math.sqrt(width)


def _layer(spec: ModelSpec, weights: Weights, index: int) -> layers.DecoderLayer:
    name, heads = f"model.decoder.layers.{index}", spec.decoder.num_heads
    qkv_proj = weights.linear(*(f"{name}.self_attn.{part}_proj" for part in "qkv"))
    cross = (weights.linear(f"{name}.encoder_attn.{part}_proj") for part in "qo")
    eps = spec.decoder.layer_norm_eps
    return layers.DecoderLayer(
        layers.SelfAttention(index, heads, qkv_proj, weights.linear(f"{name}.self_attn.o_proj")),
        weights.norm(f"{name}.input_layernorm", eps),
        layers.CrossAttention(index, heads, *cross),
        weights.norm(f"{name}.post_attention_layernorm", eps),
        layers.MLP(weights.linear(f"{name}.mlp.fc1"), weights.linear(f"{name}.mlp.fc2"), "relu"),
        weights.norm(f"{name}.final_layernorm", eps),
    )
