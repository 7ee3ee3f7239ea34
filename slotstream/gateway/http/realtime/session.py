"""A Realtime session's settings, in the current form and the beta form."""

import re
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError

from slotstream.client.options import live_config
from slotstream.gateway.http.errors import BadField
from slotstream.gateway.http.replies import Json
from slotstream.gateway.speech.listener import SILENCE_SECONDS
from slotstream_protos.v1.speech_pb2 import StreamingConfig

_LOGPROBS = "item.input_audio_transcription.logprobs"
# These take no server VAD unless asked, and their clients count on that.
_MANUAL_MODELS = ("gpt-realtime-whisper", "gpt-live-transcribe")
# A URL may name a model for conversation, which says nothing about the one that transcribes.
_CONVERSATION_MODEL = re.compile(r"gpt-(?!realtime-whisper).*realtime.*")
_ENCODINGS = {"audio/pcm": "pcm_s16le", "audio/pcmu": "mulaw", "audio/pcma": "alaw"}
_BETA_FORMATS = {"audio/pcm": "pcm16", "audio/pcmu": "g711_ulaw", "audio/pcma": "g711_alaw"}
_BETA_NAMES = {
    "format": "input_audio_format",
    "transcription": "input_audio_transcription",
    "turn_detection": "turn_detection",
    "noise_reduction": "input_audio_noise_reduction",
}
# The pause that stands in for semantic_vad, in seconds.
_EAGERNESS = {"high": 0.4, "medium": 0.7, "auto": 0.7, "low": 1.2}


class AudioFormat(BaseModel):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: int = Field(default=24_000, ge=8_000, le=48_000)

    @property
    def sample_rate(self) -> int:
        return self.rate if self.type == "audio/pcm" else 8_000

    @property
    def width(self) -> int:
        return 2 if self.type == "audio/pcm" else 1

    @property
    def bytes_per_second(self) -> int:
        return self.sample_rate * self.width


class _Transcription(BaseModel):
    model: str | None = None
    language: str | None = None
    languages: list[str] | None = None
    keywords: list[str] | None = None
    prompt: str | None = None


class TurnDetection(BaseModel):
    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    threshold: float = Field(default=0.5, ge=0, le=1)
    prefix_padding_ms: int = Field(default=300, ge=0, le=60_000)
    silence_duration_ms: int = Field(default=500, ge=0, le=3_600_000)
    eagerness: Literal["low", "medium", "high", "auto"] = "auto"

    @property
    def silence_seconds(self) -> float:
        if self.type == "semantic_vad":
            return _EAGERNESS[self.eagerness]
        low, high = SILENCE_SECONDS
        return min(max(self.silence_duration_ms / 1000, low), high)

    def describe(self) -> Json:
        if self.type == "semantic_vad":
            return self.model_dump(include={"type", "eagerness"})
        return self.model_dump(exclude={"eagerness"})


class Session(BaseModel):
    """Unknown keys are ignored: clients send settings that only OpenAI's models have."""

    format: AudioFormat = AudioFormat()
    transcription: _Transcription = _Transcription()
    turn_detection: TurnDetection | None = None  # unset: the model's name decides
    noise_reduction: Json | None = None  # has no effect
    include: list[str] | None = None

    @classmethod
    def for_model(cls, name: str) -> Self:
        model = None if _CONVERSATION_MODEL.fullmatch(name) else name or None
        return cls(transcription=_Transcription(model=model))

    @property
    def server_vad(self) -> TurnDetection | None:
        """None if the client commits each turn itself."""
        if "turn_detection" in self.model_fields_set:
            return self.turn_detection
        manual = (self.transcription.model or "").startswith(_MANUAL_MODELS)
        return None if manual else TurnDetection()

    @property
    def logprobs(self) -> bool:
        return _LOGPROBS in (self.include or ())

    def acts_like(self, other: Self) -> bool:
        names = "format", "transcription", "server_vad", "logprobs"
        return all(getattr(self, name) == getattr(other, name) for name in names)

    def updated(self, update: object) -> Self:
        """Returns the session with an update in either form. What that omits keeps its value."""
        settings = self.model_dump(exclude_unset=True)
        for name, value in _read_update(update).items():
            earlier = settings.get(name)
            if name == "transcription" and earlier and isinstance(value, Mapping):
                if value.keys() & {"language", "languages"}:  # Each replaces the other.
                    earlier |= {"language": None, "languages": None}
                value = {**earlier, **value}
            elif name == "turn_detection" and earlier and isinstance(value, Mapping):
                value = {**earlier, **value}
            if value is not None or name not in ("format", "transcription"):
                settings[name] = value
        try:
            return self.model_validate(settings)
        except ValidationError as error:
            first = error.errors()[0]
            name = ".".join(map(str, ("session", *first["loc"])))
            raise BadField(name, first["msg"].removeprefix("Input ")) from None

    def config(self) -> StreamingConfig:
        """Returns the live request that carries these settings out."""
        asked, vad = self.transcription, self.server_vad
        options: dict[str, Any] = {
            "model": asked.model,
            "language": asked.language,
            "language_candidates": asked.languages,
            "hotwords": asked.keywords,
            "prompt": asked.prompt,
            "committed_text": True,  # No event of this protocol takes text back.
            "turn_events": True,
            "manual_turns": vad is None,
        }
        if vad is not None:
            options["silence_seconds"] = vad.silence_seconds
            # The square takes OpenAI's default to ours.
            options["vad_threshold"] = min(max(vad.threshold**2, 0.01), 0.99)
        return live_config(self.format.sample_rate, _ENCODINGS[self.format.type], options)

    def describe(self, *, beta: bool) -> Json:
        vad, format = self.server_vad, self.format
        rate = {"rate": format.rate} if format.type == "audio/pcm" else {}
        audio = {
            "format": _BETA_FORMATS[format.type] if beta else {"type": format.type, **rate},
            "transcription": self.transcription.model_dump(exclude_none=True),
            "turn_detection": vad and vad.describe(),
            "noise_reduction": self.noise_reduction,
        }
        common = {"object": "realtime.transcription_session", "include": self.include}
        if beta:
            return common | {_BETA_NAMES[name]: value for name, value in audio.items()}
        return common | {"type": "transcription", "audio": {"input": audio}}


def _read_update(update: object) -> Json:
    """Returns the settings that an update names, under the names of `Session`."""
    session = _object(update, "session")
    audio = _object(session.get("audio") or {}, "session.audio")
    nested = _object(audio.get("input") or {}, "session.audio.input")
    given = {name: session[flat] for name, flat in _BETA_NAMES.items() if flat in session}
    given |= {name: nested[name] for name in _BETA_NAMES if name in nested}
    if isinstance(format := given.get("format"), str):
        types = {flat: name for name, flat in _BETA_FORMATS.items()}
        given["format"] = {"type": types.get(format, format)}
    return given | ({"include": session["include"]} if "include" in session else {})


def _object(value: object, name: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise BadField(name, "must be an object")
    return value
