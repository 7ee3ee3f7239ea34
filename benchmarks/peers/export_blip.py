"""Converts BLIP for OpenVINO, with int8 weights. optimum-intel has no exporter for it.

It makes the two graphs that optimum-intel makes of other encoder-decoder models: an encoder that
also projects the cross-attention keys and values, and one decode step over a KV cache.
"""

import argparse
import shutil
from pathlib import Path
from typing import Any

import nncf
import openvino
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor


def _heads(attention: Any, x: Tensor) -> Tensor:
    """[images, positions, width] -> [images, heads, positions, head_dim]."""
    shape = attention.num_attention_heads, attention.attention_head_size
    return x.reshape(x.shape[0], x.shape[1], *shape).transpose(1, 2)


def _keys_values(attention: Any, x: Tensor) -> list[Tensor]:
    return [_heads(attention, project(x)) for project in (attention.key, attention.value)]


def _attend(block: Any, x: Tensor, keys: Tensor, values: Tensor) -> Any:
    attended = F.scaled_dot_product_attention(_heads(block.self, block.self.query(x)), keys, values)
    return block.output(attended.transpose(1, 2).flatten(2), x)


class _EncoderGraph(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.vision, self.layers = model.vision_model, model.text_decoder.bert.encoder.layer

    def forward(self, pixels: Tensor) -> list[Tensor]:
        x = self.vision(pixels).last_hidden_state
        return [kv for layer in self.layers for kv in _keys_values(layer.crossattention.self, x)]


class _StepGraph(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.decoder = model.text_decoder

    def forward(self, tokens: Tensor, position: Tensor, *cache: Tensor) -> list[Tensor]:
        """Takes every layer's own keys and values, then the encoder's. Gives logits and its own."""
        x = self.decoder.bert.embeddings(tokens, position)
        own, cross = cache[: len(cache) // 2], cache[len(cache) // 2 :]
        grown: list[Tensor] = []
        for i, layer in enumerate(self.decoder.bert.encoder.layer):
            new = _keys_values(layer.attention.self, x)
            grown += [torch.cat([own[2 * i + j], new[j]], dim=2) for j in range(2)]
            x = _attend(layer.attention, x, *grown[-2:])
            x = _attend(layer.crossattention, x, *cross[2 * i : 2 * i + 2])
            x = layer.output(layer.intermediate(x), x)
        return [self.decoder.cls(x)[:, 0], *grown]


@torch.no_grad()
def export(checkpoint: Path, folder: Path) -> None:
    def save(graph: torch.nn.Module, name: str, example: list[Tensor], shapes: list[Any]) -> None:
        traced = torch.jit.trace(graph.eval(), example, strict=False, check_trace=False)
        converted = openvino.convert_model(traced, example_input=example, input=shapes)
        openvino.save_model(nncf.compress_weights(converted), folder / f"{name}.xml")

    model: Any = transformers.BlipForConditionalGeneration.from_pretrained(checkpoint)
    text, vision = model.config.text_config, model.config.vision_config
    heads, head_dim = text.num_attention_heads, text.hidden_size // text.num_attention_heads
    pixels = torch.zeros(1, 3, vision.image_size, vision.image_size)
    save(_EncoderGraph(model), "encoder", [pixels], [list(pixels.shape)])

    tokens = torch.zeros((2, 1), dtype=torch.int64)
    cache = [torch.zeros(2, heads, 3, head_dim) for _ in range(4 * text.num_hidden_layers)]
    shapes = [[-1, 1], [1, 1], *[[-1, heads, -1, head_dim]] * len(cache)]
    save(_StepGraph(model), "step", [tokens, tokens[:1].clone(), *cache], shapes)
    model.config.save_pretrained(folder)
    for name in ("tokenizer.json", "preprocessor_config.json"):
        shutil.copy(checkpoint / name, folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", type=Path, required=True)
    arguments = parser.parse_args()
    export(arguments.model, arguments.folder)
