"""BLIP's vision encoder."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cache_daemon.kv_cache import KVCache
from encoder_svc.layers import (
    CrossProjection,
    EncoderInput,
    EncoderLayer,
    EncoderOutput,
    Pause,
    WindowShape,
    no_pause,
)
from model_runtime.config import InvalidInput, ReplicaConfig
from model_runtime.families.blip import BlipSpec
from model_runtime.weights import Weights


class BlipEncoder:
    cached_tail = False

    def __init__(
        self, config: ReplicaConfig, spec: BlipSpec, weights: Weights, kv_cache: KVCache
    ) -> None:
        self.spec = spec
        self.buckets: Sequence[int] = [3 * spec.image_size**2]
        self._runtime = weights.runtime
        self._kv_cache = kv_cache
        self._mean = torch.tensor(spec.image_mean, device=self._runtime.device)
        self._std = torch.tensor(spec.image_std, device=self._runtime.device)
        name = "vision_model.embeddings"
        self._patches = weights.input_linear(
            weights.raw(f"{name}.patch_embedding.weight").flatten(1),
            weights.raw(f"{name}.patch_embedding.bias"),
        )
        self._class = weights.tensor(f"{name}.class_embedding")
        self._positions = weights.tensor(f"{name}.position_embedding")
        self._layers = [_layer(spec, weights, i) for i in range(spec.encoder.num_layers)]
        crosses = (
            f"text_decoder.bert.encoder.layer.{i}.crossattention.self"
            for i in range(spec.decoder.num_layers)
        )
        self._cross = CrossProjection(
            weights.backend,
            weights.norm("vision_model.post_layernorm", spec.encoder.layer_norm_eps),
            [weights.linear(f"{name}.key", f"{name}.value") for name in crosses],
        )

    def blank(self) -> EncoderInput:
        return EncoderInput(bytes(self.buckets[0]))

    def measure(self, window: EncoderInput) -> WindowShape:
        if len(window.media) != self.buckets[0]:
            size = self.spec.image_size
            raise InvalidInput(f"an image is {size} x {size} pixels of 8-bit RGB")
        return WindowShape(len(window.media), self.spec.max_source_positions)

    def forward(
        self, media: Tensor, sizes: Tensor | None, pause: Pause = no_pause
    ) -> EncoderOutput:
        patch = self.spec.patch_size
        grid = self.spec.image_size // patch
        pixels = (media.view(-1, grid, patch, grid, patch, 3) / 255 - self._mean) / self._std
        rows = pixels.permute(0, 1, 3, 5, 2, 4).reshape(-1, 3 * patch**2)
        x = self._patches(rows.to(self._runtime.dtype)).unflatten(0, (len(media), -1))
        x = torch.cat([self._class.expand(len(media), 1, -1), x], dim=1) + self._positions
        for layer in self._layers:
            pause()
            x = layer(x)
        return EncoderOutput(x)

    def write(self, encoded: EncoderOutput, slots: Tensor) -> None:
        self._cross.write(encoded.hidden_states, self._kv_cache, slots)


def _layer(spec: BlipSpec, weights: Weights, index: int) -> EncoderLayer:
    name, eps = f"vision_model.encoder.layers.{index}", spec.encoder.layer_norm_eps
    return EncoderLayer(
        backend=weights.backend,
        num_heads=spec.encoder.num_heads,
        self_attn_norm=weights.norm(f"{name}.layer_norm1", eps),
        qkv_proj=weights.linear(f"{name}.self_attn.qkv"),
        o_proj=weights.linear(f"{name}.self_attn.projection"),
        mlp_norm=weights.norm(f"{name}.layer_norm2", eps),
        up_proj=weights.linear(f"{name}.mlp.fc1"),
        down_proj=weights.linear(f"{name}.mlp.fc2"),
    )
