"""Where each family's checkpoint keeps the decoder's weights."""

from collections.abc import Callable

import torch

from decoder_svc.layers import DecoderLayer, DecoderModel, Sublayer, make_head
from model_runtime.checkpoint import Checkpoint
from model_runtime.config import ModelSpec
from model_runtime.devices import Runtime
from model_runtime.weights import Weights


def load_decoder(checkpoint: Checkpoint, runtime: Runtime) -> DecoderModel:
    return _LOADERS[checkpoint.spec.family](checkpoint.spec, Weights(checkpoint.folder, runtime))


def _whisper(spec: ModelSpec, weights: Weights) -> DecoderModel:
    root, eps = "model.decoder", spec.decoder.layer_norm_eps

    def sublayer(index: int, norm: str, first: list[str], second: str) -> Sublayer:
        name = f"{root}.layers.{index}"
        return Sublayer(
            norm=weights.norm(f"{name}.{norm}_layer_norm", eps),
            norm_first=True,
            first=weights.linear(*(f"{name}.{part}" for part in first)),
            second=weights.linear(f"{name}.{second}"),
        )

    def attention(index: int, name: str, parts: str) -> Sublayer:
        return sublayer(index, name, [f"{name}.{part}_proj" for part in parts], f"{name}.out_proj")

    head = weights.raw("proj_out.weight", f"{root}.embed_tokens.weight")
    return DecoderModel(
        spec=spec,
        embed_tokens=weights.tensor(f"{root}.embed_tokens.weight", weights.runtime.cache_dtype),
        embed_positions=weights.tensor(f"{root}.embed_positions.weight"),
        embedding_norm=None,
        layers=[
            DecoderLayer(
                attention(i, "self_attn", "qkv"),
                attention(i, "encoder_attn", "q"),
                sublayer(i, "final", ["fc1"], "fc2"),
            )
            for i in range(spec.decoder.num_layers)
        ],
        head_transform=None,
        head_norm=weights.norm(f"{root}.layer_norm", eps),
        head=make_head(spec, weights, head, torch.zeros(spec.vocab_size)),
    )


def _blip(spec: ModelSpec, weights: Weights) -> DecoderModel:
    root, head, eps = (
        "text_decoder.bert",
        "text_decoder.cls.predictions",
        spec.decoder.layer_norm_eps,
    )

    def sublayer(index: int, first: list[str], output: str) -> Sublayer:
        name = f"{root}.encoder.layer.{index}"
        return Sublayer(
            norm=weights.norm(f"{name}.{output}.LayerNorm", eps),
            norm_first=False,
            first=weights.linear(*(f"{name}.{part}" for part in first)),
            second=weights.linear(f"{name}.{output}.dense"),
        )

    def attention(index: int, name: str, *parts: str) -> Sublayer:
        return sublayer(index, [f"{name}.self.{part}" for part in parts], f"{name}.output")

    tokens = f"{root}.embeddings.word_embeddings.weight"
    return DecoderModel(
        spec=spec,
        embed_tokens=weights.tensor(tokens, weights.runtime.cache_dtype),
        embed_positions=weights.tensor(f"{root}.embeddings.position_embeddings.weight"),
        embedding_norm=weights.norm(f"{root}.embeddings.LayerNorm", eps),
        layers=[
            DecoderLayer(
                attention(i, "attention", "query", "key", "value"),
                attention(i, "crossattention", "query"),
                sublayer(i, ["intermediate.dense"], "output"),
            )
            for i in range(spec.decoder.num_layers)
        ],
        head_transform=weights.linear(f"{head}.transform.dense"),
        head_norm=weights.norm(f"{head}.transform.LayerNorm", eps),
        head=make_head(
            spec,
            weights,
            weights.raw(f"{head}.decoder.weight", tokens),
            weights.raw(f"{head}.decoder.bias", f"{head}.bias"),
        ),
    )


_LOADERS: dict[str, Callable[[ModelSpec, Weights], DecoderModel]] = {
    "whisper": _whisper,
    "blip": _blip,
}
