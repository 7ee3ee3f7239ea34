"""BLIP's shapes and special tokens."""

from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer

from model_runtime.config import TransformerConfig, VisionSpec
from model_runtime.folder import Folder

# transformers leaves out of config.json what equals its defaults.
_SHAPE = {"num_hidden_layers": 12, "hidden_size": 768, "intermediate_size": 3072}
_VISION = _SHAPE | {
    "num_attention_heads": 12,
    "layer_norm_eps": 1e-5,
    "image_size": 384,
    "patch_size": 16,
}
_TEXT = _SHAPE | {
    "num_attention_heads": 8,
    "layer_norm_eps": 1e-12,
    "vocab_size": 30_524,
    "max_position_embeddings": 512,
    "bos_token_id": 30_522,
    "sep_token_id": 102,
}
_CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
_CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
_BICUBIC = 3


@dataclass(frozen=True, kw_only=True)
class BlipSpec(VisionSpec):
    family = "blip"

    patch_size: int
    image_mean: tuple[float, ...]
    image_std: tuple[float, ...]


def read_spec(folder: Folder, tokenizer: Tokenizer) -> BlipSpec:
    config = folder.json("config.json")
    architecture = (config.get("architectures") or ["BlipForConditionalGeneration"])[0]
    if architecture != "BlipForConditionalGeneration":
        raise folder.error(f"it is a {architecture}, not a captioning model")
    vision = _VISION | config.get("vision_config", {})
    text = _TEXT | config.get("text_config", {})
    if {vision.get("hidden_act", "gelu"), text.get("hidden_act", "gelu")} != {"gelu"}:
        raise folder.error("only the activation function gelu is supported")
    processor = folder.json("preprocessor_config.json")
    processor |= folder.json("processor_config.json").get("image_processor", {})
    return BlipSpec(
        encoder=_transformer(vision),
        decoder=_transformer(text),
        vocab_size=text["vocab_size"],
        max_target_positions=text["max_position_embeddings"],
        max_source_positions=(vision["image_size"] // vision["patch_size"]) ** 2 + 1,
        decoder_start_token_id=text["bos_token_id"],
        # Captions end at [SEP]; the config's eos_token_id is never generated.
        eos_token_id=text["sep_token_id"],
        image_size=vision["image_size"],
        patch_size=vision["patch_size"],
        resample=processor.get("resample", _BICUBIC),
        image_mean=tuple(processor.get("image_mean", _CLIP_MEAN)),
        image_std=tuple(processor.get("image_std", _CLIP_STD)),
    )


def _transformer(config: dict[str, Any]) -> TransformerConfig:
    return TransformerConfig(
        num_layers=config["num_hidden_layers"],
        hidden_size=config["hidden_size"],
        num_heads=config["num_attention_heads"],
        intermediate_size=config["intermediate_size"],
        layer_norm_eps=config["layer_norm_eps"],
    )
