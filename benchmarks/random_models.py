"""Checkpoints with random weights, for machines that cannot download real ones."""

import string
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import WordLevel

from model_runtime.config import SAMPLE_RATE, ModelSpec
from model_runtime.families.blip import BlipSpec
from model_runtime.families.canary import LANGUAGES, CanarySpec
from model_runtime.families.whisper import WhisperSpec

_TIMESTAMPS = 1501
_WHISPER_SPECIALS = (
    "endoftext startoftranscript en de translate transcribe startoflm startofprev nospeech"
    " notimestamps"
)
_CANARY_SPECIALS = (
    "unknown nospeech pad endoftext startoftranscript pnc nopnc startofcontext emo:undefined noitn"
    f" notimestamp nodiarize {LANGUAGES}"
)


def whisper_turbo(folder: Path) -> Path:
    """The shapes of whisper-large-v3-turbo."""
    return _whisper(folder, width=1280, encoder_layers=32, decoder_layers=4, vocab=51_866, bins=128)


def whisper_large(folder: Path) -> Path:
    """The shapes of whisper-large-v3."""
    return _whisper(folder, 1280, encoder_layers=32, decoder_layers=32, vocab=51_866, bins=128)


def whisper_toy(folder: Path, vocab: int = 2600) -> Path:
    return _whisper(folder, width=128, encoder_layers=1, decoder_layers=2, vocab=vocab, bins=80)


def canary_large(folder: Path) -> Path:
    """The shapes of canary-1b-v2."""
    return _canary(folder, 1024, encoder_layers=32, decoder_layers=8, vocab=16_384, channels=256)


def canary_toy(folder: Path) -> Path:
    return _canary(folder, 256, encoder_layers=2, decoder_layers=2, vocab=400, channels=8)


def blip_large(folder: Path) -> Path:
    """The shapes of blip-image-captioning-large."""
    return _blip(folder, _stack(1024, 24) | {"image_size": 384}, _stack(768, 12), vocab=30_524)


def blip_toy(folder: Path) -> Path:
    return _blip(folder, _stack(64, 1) | {"image_size": 64}, _stack(128, 2), vocab=300)


def random_media(spec: ModelSpec, seed: int, seconds: float = 10) -> bytes:
    """A window, as the encoder takes it. Different seeds give clearly different windows."""
    random = np.random.default_rng(seed)
    if isinstance(spec, BlipSpec):
        blocks = random.integers(0, 256, (4, 4, 3), dtype=np.uint8)
        return blocks.repeat(spec.image_size // 4, 0).repeat(spec.image_size // 4, 1).tobytes()
    pitches = random.uniform(0.02, 2, int(seconds * 10)).repeat(SAMPLE_RATE // 10)
    noise = random.normal(0, 10 ** random.uniform(-4, -1), len(pitches))
    return bytes((0.3 * np.sin(pitches.cumsum()) + noise).astype(np.float32))


def start_prompt(spec: ModelSpec) -> list[int]:
    """For speech: transcribe English, without timestamps."""
    if isinstance(spec, CanarySpec):
        return spec.prompt("en", "en")
    if isinstance(spec, WhisperSpec):
        task = [spec.languages["en"], spec.transcribe_token] if spec.languages else []
        return [spec.decoder_start_token_id, *task, spec.timestamps.off]
    return [spec.decoder_start_token_id]


def _whisper(
    folder: Path, width: int, encoder_layers: int, decoder_layers: int, vocab: int, bins: int
) -> Path:
    names = [f"<|{name}|>" for name in _WHISPER_SPECIALS.split()]
    stop = vocab - _TIMESTAMPS - len(names)
    halves: dict[str, Any] = {}
    for half, layers in (("encoder", encoder_layers), ("decoder", decoder_layers)):
        halves |= {f"{half}_layers": layers, f"{half}_ffn_dim": 4 * width}
        halves |= {f"{half}_attention_heads": width // 64}
    tokens: dict[str, Any] = {f"{name}_token_id": stop for name in ("pad", "bos", "eos")}
    tokens |= {"decoder_start_token_id": stop + 1, "begin_suppress_tokens": [stop]}
    config = transformers.WhisperConfig(
        d_model=width, vocab_size=vocab, num_mel_bins=bins, **halves, **tokens
    )
    generation: dict[str, Any] = {
        "is_multilingual": True,
        "lang_to_id": {"<|en|>": stop + 2, "<|de|>": stop + 3},
        "task_to_id": {"translate": stop + 4, "transcribe": stop + 5},
        "no_timestamps_token_id": stop + len(names) - 1,
        "max_initial_timestamp_index": 50,
    }
    _save(transformers.WhisperForConditionalGeneration, config, folder, _words(stop, names))
    transformers.GenerationConfig(**tokens, **generation).save_pretrained(folder)
    transformers.WhisperFeatureExtractor(feature_size=bins).save_pretrained(folder)
    return folder


def _canary(
    folder: Path, width: int, encoder_layers: int, decoder_layers: int, vocab: int, channels: int
) -> Path:
    encoder = {"num_mel_bins": 128, "scale_input": False, "subsampling_conv_channels": channels}
    decoder = {"vocab_size": vocab, "head_dim": 128, "num_key_value_heads": width // 128}
    config = transformers.CanaryConfig(
        encoder_config=_stack(width, encoder_layers, head_dim=128) | encoder,
        decoder_config=_stack(width, decoder_layers, head_dim=128) | decoder,
        vocab_size=vocab,
        tie_word_embeddings=False,  # Or random weights would only repeat their last token.
    )
    # As in canary-1b-v2: added tokens come first, with digits among them, and "▁" begins a word.
    specials = [f"<|{name}|>" for name in _CANARY_SPECIALS.split()]
    words = [f"▁w{i}" if i % 4 else f"x{i}" for i in range(vocab)]
    pieces = [*specials[:-1], *string.digits, specials[-1], "▁", ".", ",", *words][:vocab]
    tokenizer = Tokenizer(WordLevel({piece: i for i, piece in enumerate(pieces)}, specials[0]))
    tokenizer.add_special_tokens(specials)
    tokenizer.add_tokens(list(string.digits))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    _save(transformers.CanaryForConditionalGeneration, config, folder, tokenizer)
    generation: Any = transformers.GenerationConfig.from_model_config(config)
    generation.time_map_heads = [[encoder_layers // 2, 0], [encoder_layers // 2, 1]]
    generation._from_model_config = False  # Or transformers would drop what it does not know.
    generation.save_pretrained(folder)
    return folder


def _stack(width: int, layers: int, head_dim: int = 64) -> dict[str, Any]:
    shape = {"hidden_size": width, "intermediate_size": 4 * width}
    return shape | {"num_hidden_layers": layers, "num_attention_heads": width // head_dim}


def _blip(folder: Path, vision: dict[str, Any], text: dict[str, Any], vocab: int) -> Path:
    text = text | {"vocab_size": vocab, "bos_token_id": vocab - 2}
    config = transformers.BlipConfig(vision_config=vision, text_config=text)
    _save(transformers.BlipForConditionalGeneration, config, folder, _words(vocab, []))
    size = {"height": vision["image_size"], "width": vision["image_size"]}
    transformers.BlipImageProcessorPil(size=size).save_pretrained(folder)
    return folder


def _words(count: int, specials: list[str]) -> Tokenizer:
    tokenizer = Tokenizer(WordLevel({f"w{i}": i for i in range(count)}, unk_token="w0"))
    tokenizer.add_special_tokens(specials)
    return tokenizer


def _save(architecture: Any, config: Any, folder: Path, tokenizer: Tokenizer) -> None:
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = architecture(config)
    # transformers' own scales are so small that the text would not depend on the media.
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            parameter.data.normal_(float("norm" in name.lower() and "weight" in name), 0.05)
        else:
            sharp = any(part in name for part in ("q_proj", "query"))
            parameter.data.normal_(0, (3 if sharp else 1) / parameter[0].numel() ** 0.5)
    for name, statistic in model.named_buffers():
        if "running_" in name:  # BatchNorm's, which as 0 and 1 would hide a missing term
            statistic.add_(torch.rand_like(statistic) - 0.5)
    model.half().save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
