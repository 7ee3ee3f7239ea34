"""Whisper's decoder: pre-norm layers, learned positions, and a tied head."""

import torch
from torch import Tensor

from decoder_svc import layers
from decoder_svc.layers import AttendCross, AttendSelf
from model_runtime.config import ModelSpec
from model_runtime.weights import Weights


class WhisperDecoder:
    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        self.spec, self.runtime, self.backend = spec, weights.runtime, weights.backend
        tokens = "model.decoder.embed_tokens.weight"
        # First, because its floats and their padded copy are the peak of loading.
        self.lm_head = layers.make_lm_head(
            spec, weights, weights.raw("proj_out.weight", tokens), torch.zeros(spec.vocab_size)
        )
        self.embeddings = layers.Embeddings(
            weights.tensor(tokens, weights.runtime.cache_dtype),
            weights.tensor("model.decoder.embed_positions.weight"),
        )
        self.layers = [_layer(spec, weights, i) for i in range(spec.decoder.num_layers)]
        self.norm = weights.norm("model.decoder.layer_norm", spec.decoder.layer_norm_eps)

    def forward(
        self, tokens: Tensor, positions: Tensor, attend_self: AttendSelf, attend_cross: AttendCross
    ) -> Tensor:
        x = self.embeddings(tokens, positions)
        for layer in self.layers:
            x = layer.self_attn(x, attend_self, layer.self_attn_norm)
            x = layer.cross_attn(x, attend_cross, layer.cross_attn_norm)
            x = layer.mlp(x, layer.mlp_norm)
        return x

    def compute_logits(self, x: Tensor) -> Tensor:
        return self.lm_head(x, norm=self.norm).float()


def _layer(spec: ModelSpec, weights: Weights, index: int) -> layers.DecoderLayer:
    name, heads = f"model.decoder.layers.{index}", spec.decoder.num_heads
    qkv_proj = weights.linear(*(f"{name}.self_attn.{part}_proj" for part in "qkv"))
    parts = "self_attn.out_proj", "encoder_attn.q_proj", "encoder_attn.out_proj", "fc1", "fc2"
    o_proj, q_proj, cross_o_proj, fc1, fc2 = (weights.linear(f"{name}.{part}") for part in parts)
    eps = spec.decoder.layer_norm_eps
    return layers.DecoderLayer(
        layers.SelfAttention(index, heads, qkv_proj, o_proj),
        weights.norm(f"{name}.self_attn_layer_norm", eps),
        layers.CrossAttention(index, heads, q_proj, cross_o_proj),
        weights.norm(f"{name}.encoder_attn_layer_norm", eps),
        layers.MLP(fc1, fc2, "gelu"),
        weights.norm(f"{name}.final_layer_norm", eps),
    )
