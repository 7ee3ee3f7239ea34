"""Checks a request's options against what its model can do."""

from dataclasses import dataclass

from model_runtime.families.whisper import WhisperSpec
from slotstream.errors import invalid
from slotstream.gateway.models import ServedModel
from slotstream.gateway.speech.language_names import language_code
from slotstream.gateway.speech.prompts import Prompts
from slotstream.gateway.text.sampling_params import read_sampling_params
from slotstream_protos.internal.decoder_pb2 import SamplingParams
from slotstream_protos.v1 import speech_pb2


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    compression_ratio: float
    logprob: float
    no_speech: float
    # The model often takes a lone word for silence. Only a request's own threshold drops it.
    spare_clear_speech: bool


@dataclass(frozen=True, kw_only=True)
class SpeechOptions:
    spec: WhisperSpec
    language: str | None  # None: detected, among the candidates
    candidates: tuple[str, ...]
    prompts: Prompts
    params: SamplingParams
    timestamps: bool
    word_timestamps: bool
    vad: bool
    condition_on_previous_text: bool
    fallback: bool
    thresholds: Thresholds
    split_channels: bool
    track: int | None


def read_options(model: ServedModel, asked: speech_pb2.TranscribeOptions) -> SpeechOptions:
    spec = model.spec
    assert isinstance(spec, WhisperSpec)
    if asked.task not in speech_pb2.Task.values():
        raise invalid(f"task {asked.task} is neither TASK_TRANSCRIBE nor TASK_TRANSLATE")
    translate = asked.task == speech_pb2.TASK_TRANSLATE
    if translate and not spec.languages:
        raise invalid(f"{model.name} knows only English, so it cannot translate")
    if translate and not spec.translates:
        raise invalid(
            f"{model.name} was not trained to translate; serve one that was, such as "
            "openai/whisper-large-v3"
        )
    if asked.track < 0:
        raise invalid(f"track counts from 0, and cannot be {asked.track}")
    language, candidates = _read_languages(model.name, spec, asked)
    params = read_sampling_params(model, asked.decoding)
    params.timestamps = asked.timestamps or not asked.HasField("timestamps")
    return SpeechOptions(
        spec=spec,
        language=language,
        candidates=candidates,
        prompts=Prompts(
            spec,
            model.tokenizer,
            params,
            translate=translate,
            prompt=asked.prompt,
            hotwords=asked.hotwords,
        ),
        params=params,
        timestamps=params.timestamps,
        word_timestamps=asked.word_timestamps,
        vad=asked.vad or not asked.HasField("vad"),
        condition_on_previous_text=asked.condition_on_previous_text,
        fallback=asked.fallback or not asked.HasField("fallback"),
        thresholds=_read_thresholds(asked),
        split_channels=asked.split_channels,
        track=asked.track if asked.HasField("track") else None,
    )


def _read_languages(
    model: str, spec: WhisperSpec, asked: speech_pb2.TranscribeOptions
) -> tuple[str | None, tuple[str, ...]]:
    def read(typed: str) -> str:
        code = language_code(typed)
        if not spec.languages and code != "en":
            raise invalid(f"{model} knows only English, not the language {typed[:40]!r}")
        if spec.languages and code not in spec.languages:
            raise invalid(
                f"{model} does not know the language {typed[:40]!r}; give a code such as 'en', "
                "a name such as 'german', or nothing to have it detected"
            )
        return code

    candidates = tuple(dict.fromkeys(read(c) for c in asked.language_candidates if c.strip()))
    if asked.language.strip().lower() in ("", "auto"):
        return (None, candidates or tuple(spec.languages)) if spec.languages else ("en", ())
    language = read(asked.language)
    if candidates and language not in candidates:
        raise invalid(f"the language {language!r} is not among language_candidates; give only one")
    return language, ()


def _read_thresholds(asked: speech_pb2.TranscribeOptions) -> Thresholds:
    thresholds = Thresholds(
        compression_ratio=(
            asked.compression_ratio_threshold
            if asked.HasField("compression_ratio_threshold")
            else 2.4
        ),
        logprob=asked.logprob_threshold if asked.HasField("logprob_threshold") else -1.0,
        no_speech=asked.no_speech_threshold if asked.HasField("no_speech_threshold") else 0.6,
        spare_clear_speech=not asked.HasField("no_speech_threshold"),
    )
    # Written so that NaN fails each test.
    if not thresholds.compression_ratio > 0:
        raise invalid("compression_ratio_threshold must be above 0")
    if not thresholds.logprob <= 0:
        raise invalid("logprob_threshold must be at most 0")
    if not 0 <= thresholds.no_speech <= 1:
        raise invalid("no_speech_threshold must be from 0 to 1")
    return thresholds
