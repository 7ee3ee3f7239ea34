"""The keyword arguments of the clients' calls, and the messages that they make.

The .proto files give each option's range and default. None is the same as leaving one out.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, TypedDict

from slotstream.errors import invalid
from slotstream_protos.v1 import admin_pb2, decoding_pb2, speech_pb2, vision_pb2

Encoding = Literal["pcm_s16le", "pcm_f32le", "mulaw", "alaw"]
Task = Literal["transcribe", "translate"]

_REPEATED = {"suppress_words", "hotwords", "language_candidates", "prompts"}


class DecodingOptions(TypedDict, total=False):
    num_beams: int | None
    max_new_tokens: int | None
    min_new_tokens: int | None
    temperature: float | None
    seed: int | None
    top_k: int | None
    top_p: float | None
    repetition_penalty: float | None
    no_repeat_ngram_size: int | None
    length_penalty: float | None
    suppress_words: Sequence[str] | None


class _RequestOptions(DecodingOptions, total=False):
    model: str | None
    request_id: str | None
    priority: Literal["low", "normal", "high"] | None
    # Seconds for the whole call, in place of the client's.
    timeout: float | None


class TranscribeOptions(_RequestOptions, total=False):
    language: str | None
    language_candidates: Sequence[str] | None
    task: Task | None
    target_language: str | None
    prompt: str | None
    hotwords: Sequence[str] | None
    word_timestamps: bool | None
    timestamps: bool | None
    vad: bool | None
    condition_on_previous_text: bool | None
    fallback: bool | None
    compression_ratio_threshold: float | None
    logprob_threshold: float | None
    no_speech_threshold: float | None
    split_channels: bool | None
    track: int | None
    start_seconds: float | None
    end_seconds: float | None


class _LiveMode(TypedDict, total=False):
    committed_text: bool | None
    interim_results: bool | None
    turn_events: bool | None
    silence_seconds: float | None
    manual_turns: bool | None
    vad_threshold: float | None


class LiveOptions(TranscribeOptions, _LiveMode, total=False):
    pass


class CaptionOptions(_RequestOptions, total=False):
    # A beginning to continue, or several: each gives one caption.
    prompt: str | Sequence[str] | None
    alt_text: bool | None


class EvictOptions(TypedDict, total=False):
    request_id: str | None
    model: str | None
    older_than_seconds: float | None
    idle: bool
    all: bool
    dry_run: bool


def transcribe_options(options: Mapping[str, Any]) -> speech_pb2.TranscribeOptions:
    fields = _given(options, TranscribeOptions)
    if "task" in fields:
        fields["task"] = _enum(speech_pb2.Task, "task", fields["task"])
    with _checked():
        return speech_pb2.TranscribeOptions(**_nested(fields))


def caption_options(options: Mapping[str, Any]) -> vision_pb2.CaptionOptions:
    fields = _given(options, CaptionOptions)
    if "prompt" in fields:
        fields["prompts"] = fields.pop("prompt")
    with _checked():
        return vision_pb2.CaptionOptions(**_nested(fields))


def live_config(
    sample_rate: int, encoding: str, options: Mapping[str, Any]
) -> speech_pb2.StreamingConfig:
    fields = _given(options, LiveOptions)
    mode = {name: fields.pop(name) for name in fields.keys() & _LiveMode.__annotations__}
    mode |= {
        "sample_rate": sample_rate,
        "encoding": _enum(speech_pb2.Encoding, "encoding", encoding),
    }
    with _checked():
        live = speech_pb2.LiveMode(**mode)
    return speech_pb2.StreamingConfig(options=transcribe_options(fields), live=live)


def evict_request(options: Mapping[str, Any]) -> admin_pb2.EvictSlotsRequest:
    with _checked():
        return admin_pb2.EvictSlotsRequest(**_given(options, EvictOptions))


def _given(options: Mapping[str, Any], known: type) -> dict[str, Any]:
    for name in options.keys() - known.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {name!r}")
    return {
        name: value for name, value in options.items() if value is not None and name != "timeout"
    }


def _nested(fields: dict[str, Any]) -> dict[str, Any]:
    for name in _REPEATED & fields.keys():
        # Protobuf would take a lone string for a list of letters.
        if isinstance(fields[name], str):
            fields[name] = [fields[name]]
    if "priority" in fields:
        fields["priority"] = _enum(decoding_pb2.Priority, "priority", fields["priority"])
    decoding = {name: fields.pop(name) for name in fields.keys() & DecodingOptions.__annotations__}
    return {**fields, "decoding": decoding_pb2.Decoding(**decoding)}


def _enum(enum: Any, option: str, value: str) -> Any:
    choices = {name.partition("_")[2].lower(): number for name, number in enum.items() if number}
    if value not in choices:
        raise invalid(f"{option} must be one of {', '.join(choices)}, not {value!r}")
    return choices[value]


@contextmanager
def _checked() -> Iterator[None]:
    """A value that its field cannot hold fails as it would have at the server."""
    try:
        yield
    except ValueError as error:
        raise invalid(f"an option cannot be sent: {error}") from None
