"""Whisper's shapes and special tokens."""

import re
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer

from model_runtime.config import SAMPLE_RATE, SpeechSpec, Timestamps, TransformerConfig
from model_runtime.folder import Folder

HOP = 160  # samples for each log-mel frame
WINDOW_SAMPLES = 30 * SAMPLE_RATE
SAMPLES_PER_POSITION = 2 * HOP  # of the encoder; also the step between timestamp tokens
SECONDS_PER_POSITION = SAMPLES_PER_POSITION / SAMPLE_RATE
_MULTILINGUAL_VOCAB = 51_865


@dataclass(frozen=True, kw_only=True)
class WhisperSpec(SpeechSpec):
    family = "whisper"

    timestamps: Timestamps
    num_mel_bins: int
    transcribe_token: int
    translate_token: int
    previous_token: int  # <|startofprev|>
    no_speech_token: int

    @property
    def text_token_ids(self) -> range:
        return range(self.eos_token_id)


def read_spec(folder: Folder, tokenizer: Tokenizer) -> WhisperSpec:
    config = folder.json("config.json")
    generation = folder.json("generation_config.json") or config
    if config.get("activation_function", "gelu") != "gelu":
        raise folder.error("only the activation function gelu is supported")

    def token(name: str) -> int:
        return folder.token_id(tokenizer, f"<|{name}|>")

    decoder = _transformer(config, "decoder")
    if config["max_source_positions"] * SAMPLES_PER_POSITION != WINDOW_SAMPLES:
        raise folder.error("only a window of 30 s (max_source_positions 1500) is supported")
    multilingual = generation.get("is_multilingual", config["vocab_size"] >= _MULTILINGUAL_VOCAB)
    no_timestamps = token("notimestamps")
    # Each generation of Whisper numbers its special tokens differently.
    if generation.get("no_timestamps_token_id", no_timestamps) != no_timestamps:
        raise folder.error("its tokenizer is another Whisper's; copy that of its own base model")
    return WhisperSpec(
        encoder=_transformer(config, "encoder"),
        decoder=decoder,
        vocab_size=config["vocab_size"],
        max_target_positions=config["max_target_positions"],
        max_source_positions=config["max_source_positions"],
        decoder_start_token_id=token("startoftranscript"),
        eos_token_id=token("endoftext"),
        suppress_tokens=tuple(generation.get("suppress_tokens") or ()),
        begin_suppress_tokens=tuple(generation.get("begin_suppress_tokens") or ()),
        timestamps=Timestamps(
            first=no_timestamps + 1,
            off=no_timestamps,
            max_initial=generation.get("max_initial_timestamp_index") or 50,
        ),
        alignment_heads=decoder.alignment_heads(generation.get("alignment_heads") or ()),
        warnings=decoder.check_heads(generation.get("alignment_heads") or ()),
        window_samples=WINDOW_SAMPLES,
        seconds_per_position=SECONDS_PER_POSITION,
        num_mel_bins=config["num_mel_bins"],
        languages=_languages(tokenizer) if multilingual else {},
        default_language=_fixed_language(folder, tokenizer) if multilingual else "",
        translates=multilingual and _has_learnt_to_translate(config, generation),
        transcribe_token=token("transcribe"),
        translate_token=token("translate"),
        previous_token=token("startofprev"),
        # Named <|nocaptions|> or <|nospeech|>, by the checkpoint's age.
        no_speech_token=no_timestamps - 1,
    )


def _transformer(config: dict[str, Any], half: str) -> TransformerConfig:
    return TransformerConfig(
        num_layers=config[f"{half}_layers"],
        hidden_size=config["d_model"],
        num_heads=config[f"{half}_attention_heads"],
        intermediate_size=config[f"{half}_ffn_dim"],
        layer_norm_eps=1e-5,
    )


def _has_learnt_to_translate(config: dict[str, Any], generation: dict[str, Any]) -> bool:
    # Turbo and the distilled models, which have lost most of their decoder, were trained only to
    # transcribe. Asked to translate, they answer in the language that is spoken.
    pruned = 2 * config["decoder_layers"] < config["encoder_layers"]
    return not pruned or generation.get("task") == "translate"


def _fixed_language(folder: Folder, tokenizer: Tokenizer) -> str:
    # Never from config.json, where OpenAI's own multilingual models force English.
    generation = folder.json("generation_config.json")
    if isinstance(language := generation.get("language"), str):
        return language.strip("<|>")
    forced = dict(generation.get("forced_decoder_ids") or ()).get(1)
    return next((code for code, token in _languages(tokenizer).items() if token == forced), "")


def _languages(tokenizer: Tokenizer) -> dict[str, int]:
    added = sorted(tokenizer.get_added_tokens_decoder().items())
    return {
        match[1]: token
        for token, text in added
        if (match := re.fullmatch(r"<\|([a-z]{2,3})\|>", text.content))
    }
