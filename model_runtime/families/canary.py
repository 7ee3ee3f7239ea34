"""Canary's shapes and special tokens."""

import math
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer

from model_runtime.config import SAMPLE_RATE, SpeechSpec, TransformerConfig
from model_runtime.folder import Folder

HOP = 160  # samples for each log-mel frame
FFT = 512
FRAME_SAMPLES = 400
PREEMPHASIS = 0.97
SUBSAMPLING = 8  # frames for each position of the encoder's output
_WINDOW_SAMPLES = 30 * SAMPLE_RATE
# The checkpoint has 1,024, of which a window of speech fills about 150. Each costs 32 kB a slot.
_MAX_TARGET_POSITIONS = 448
# The tokenizer has a token for every ISO code. These are the languages that it was trained on.
LANGUAGES = "bg cs da de el en es et fi fr hr hu it lt lv mt nl pl pt ro ru sk sl sv uk"
# (layer, head) of canary-1b-v2, whose checkpoint names none. docs/models.md has the method.
_HEADS = {
    "alignment_heads": ((3, 6), (5, 0), (6, 1), (7, 7)),
    # This layer of the encoder moves speech away from the position at which it was heard.
    "time_map_heads": ((18, 6), (18, 7)),
}

# What our forward passes take for granted, by its name in transformers' configs.
_FIXED: dict[str, dict[str, object]] = {
    "encoder_config": {
        "hidden_act": "silu",
        "subsampler_hidden_act": "relu",
        "attention_bias": True,
        "convolution_bias": True,
        "scale_input": False,
        "subsampling_factor": SUBSAMPLING,
        "subsampling_conv_kernel_size": 3,
        "subsampling_conv_stride": 2,
    },
    "decoder_config": {"hidden_act": "relu"},
    "feature_extractor": {
        "sampling_rate": SAMPLE_RATE,
        "hop_length": HOP,
        "n_fft": FFT,
        "win_length": FRAME_SAMPLES,
        "preemphasis": PREEMPHASIS,
    },
}


@dataclass(frozen=True, kw_only=True)
class CanarySpec(SpeechSpec):
    family = "canary"

    num_mel_bins: int
    # A prompt is these, the source and the target language, then the style.
    start_tokens: tuple[int, ...]
    style_tokens: tuple[int, ...]  # with punctuation, and without times or speakers

    @property
    def encoder_layer_parameters(self) -> int:
        width = self.encoder.hidden_size
        return width * (8 * width + 4 * self.encoder.intermediate_size)

    @property
    def target_languages(self) -> list[str]:
        return list(self.languages)

    def prompt(self, source: str, target: str) -> list[int]:
        """Returns the tokens that ask for speech in one language as text in another."""
        languages = self.languages[source], self.languages[target]
        return [*self.start_tokens, *languages, *self.style_tokens]


def read_spec(folder: Folder, tokenizer: Tokenizer) -> CanarySpec:
    config = folder.json("processor_config.json") | folder.json("config.json")
    for part, fixed in _FIXED.items():
        for name, value in fixed.items():
            if config.get(part, {}).get(name, value) != value:
                raise folder.error(f"only {name}={value} is supported in its {part}")

    def tokens(names: str) -> tuple[int, ...]:
        return tuple(folder.token_id(tokenizer, f"<|{name}|>") for name in names.split())

    named = _HEADS | folder.json("generation_config.json")
    encoder = _transformer(folder, config["encoder_config"])
    decoder = _transformer(folder, config["decoder_config"])
    # transformers' template leaves out the space, without which the model translates far worse.
    space = folder.token_id(tokenizer, "▁")
    start_tokens = (space, *tokens("startofcontext startoftranscript emo:undefined"))
    positions = config["decoder_config"]["max_position_embeddings"]
    return CanarySpec(
        encoder=encoder,
        decoder=decoder,
        vocab_size=config["vocab_size"],
        max_target_positions=min(positions, _MAX_TARGET_POSITIONS),
        max_source_positions=math.ceil(_WINDOW_SAMPLES / HOP / SUBSAMPLING),
        decoder_start_token_id=space,
        eos_token_id=folder.token_id(tokenizer, "<|endoftext|>"),
        alignment_heads=decoder.alignment_heads(named["alignment_heads"]),
        median_filter_width=1,
        warnings=decoder.check_heads(named["alignment_heads"]),
        time_map_heads=encoder.existing_heads(named["time_map_heads"]),
        window_samples=_WINDOW_SAMPLES,
        seconds_per_position=HOP * SUBSAMPLING / SAMPLE_RATE,
        languages=dict(zip(LANGUAGES.split(), tokens(LANGUAGES), strict=True)),
        translates=True,
        reads_context=False,
        num_mel_bins=config["encoder_config"]["num_mel_bins"],
        control_token_ids=_control_tokens(tokenizer),
        start_tokens=start_tokens,
        style_tokens=tokens("pnc noitn notimestamp nodiarize"),
    )


def _control_tokens(tokenizer: Tokenizer) -> frozenset[int]:
    """Returns the added tokens but for the ten digits, which lie in their midst."""
    added = tokenizer.get_added_tokens_decoder().items()
    return frozenset(i for i, token in added if token.content.startswith("<"))


def _transformer(folder: Folder, config: dict[str, Any]) -> TransformerConfig:
    hidden_size, heads = config["hidden_size"], config["num_attention_heads"]
    grouped = config.get("num_key_value_heads", heads) != heads
    if grouped or config.get("head_dim", hidden_size // heads) * heads != hidden_size:
        raise folder.error("its queries, keys and values must each be as wide as hidden_size")
    return TransformerConfig(
        num_layers=config["num_hidden_layers"],
        hidden_size=hidden_size,
        num_heads=heads,
        intermediate_size=config["intermediate_size"],
        layer_norm_eps=1e-5,
    )
