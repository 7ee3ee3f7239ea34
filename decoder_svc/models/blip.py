"""BLIP's text decoder: BERT's post-norm layers, with cross-attention."""

from torch import Tensor

from decoder_svc import layers
from decoder_svc.layers import AttendCross, AttendSelf
from model_runtime.config import ModelSpec
from model_runtime.weights import Weights


class BlipDecoder:
    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        self.spec, self.runtime, self.backend = spec, weights.runtime, weights.backend
        name, head = "text_decoder.bert.embeddings", "text_decoder.cls.predictions"
        tokens, eps = f"{name}.word_embeddings.weight", spec.decoder.layer_norm_eps
        self.embeddings = layers.Embeddings(
            weights.tensor(tokens, weights.runtime.cache_dtype),
            weights.tensor(f"{name}.position_embeddings.weight"),
        )
        self.embedding_norm = weights.norm(f"{name}.LayerNorm", eps)
        self.layers = [_layer(spec, weights, i) for i in range(spec.decoder.num_layers)]
        self.transform = weights.linear(f"{head}.transform.dense")
        self.transform_norm = weights.norm(f"{head}.transform.LayerNorm", eps)
        weight = weights.raw(f"{head}.decoder.weight", tokens)
        bias = weights.raw(f"{head}.decoder.bias", f"{head}.bias")
        self.lm_head = layers.make_lm_head(spec, weights, weight, bias)

    def forward(
        self, tokens: Tensor, positions: Tensor, attend_self: AttendSelf, attend_cross: AttendCross
    ) -> Tensor:
        x = self.embedding_norm(self.embeddings(tokens, positions))
        for layer in self.layers:
            x = layer.self_attn_norm(layer.self_attn(x, attend_self))
            x = layer.cross_attn_norm(layer.cross_attn(x, attend_cross))
            x = layer.mlp_norm(layer.mlp(x))
        return x

    def compute_logits(self, x: Tensor) -> Tensor:
        return self.lm_head(self.transform(x, activation="gelu"), norm=self.transform_norm).float()


def _layer(spec: ModelSpec, weights: Weights, index: int) -> layers.DecoderLayer:
    name, heads = f"text_decoder.bert.encoder.layer.{index}", spec.decoder.num_heads
    qkv_proj = weights.linear(*(f"{name}.attention.self.{p}" for p in ("query", "key", "value")))
    q_proj = weights.linear(f"{name}.crossattention.self.query")
    outputs = [f"{name}.{part}output" for part in ("attention.", "crossattention.", "")]
    o_proj, cross_o_proj, down_proj = (weights.linear(f"{each}.dense") for each in outputs)
    norms = [weights.norm(f"{each}.LayerNorm", spec.decoder.layer_norm_eps) for each in outputs]
    return layers.DecoderLayer(
        layers.SelfAttention(index, heads, qkv_proj, o_proj),
        norms[0],
        layers.CrossAttention(index, heads, q_proj, cross_o_proj),
        norms[1],
        layers.MLP(weights.linear(f"{name}.intermediate.dense"), down_proj, "gelu"),
        norms[2],
    )
