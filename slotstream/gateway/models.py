"""The served models, and the names by which requests find them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import grpc
from tokenizers import Tokenizer

from model_runtime.checkpoint import open_checkpoint
from model_runtime.config import MAX_BEAMS, ModelSpec, SpeechSpec
from slotstream.errors import SlotstreamError, invalid
from slotstream.gateway.requests.uploads import MAX_MESSAGE_BYTES
from slotstream.settings import ModelEntry, Settings
from slotstream_protos.v1 import models_pb2

# Each means the default speech model, so that OpenAI's clients need only a new base URL.
_OPENAI_NAMES = (
    "whisper-1",
    "gpt-transcribe",
    "gpt-4o-transcribe",
    "gpt-4o-mini-transcribe",
    "gpt-4o-mini-transcribe-2025-12-15",
    "gpt-live-transcribe",
    "gpt-realtime-whisper",
)
_OPENAI_DIARIZER = "gpt-4o-transcribe-diarize"


@dataclass(eq=False)
class ServedModel:
    name: str
    spec: ModelSpec
    tokenizer: Tokenizer
    # The self slots of its smallest replica, and so the most that one lease can hold. None until
    # a replica has been ready.
    max_sequences: int | None = None

    @property
    def max_beams(self) -> int:
        return min(MAX_BEAMS, self.max_sequences or MAX_BEAMS)


class ModelRegistry:
    def __init__(self, entries: Sequence[ModelEntry]) -> None:
        """Blocks while it reads, or downloads, each model's config and tokenizer."""
        self._models: list[ServedModel] = []
        for entry in entries:
            checkpoint = open_checkpoint(entry.source, weights=False)
            self._models.append(ServedModel(entry.name, checkpoint.spec, checkpoint.tokenizer))
        self._defaults = {model.spec.kind: model for model in reversed(self._models)}
        self._by_name = {model.name: model for model in self._models}
        for entry, model in zip(entries, self._models, strict=True):
            if not Path(entry.source).expanduser().is_dir():  # Callers are not told our paths.
                self._by_name.setdefault(entry.source, model)
        for name in _OPENAI_NAMES if "speech" in self._defaults else ():
            self._by_name.setdefault(name, self._defaults["speech"])

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models)

    def find(self, name: str, kind: str | None = None) -> ServedModel:
        """An empty name means the first model of the kind."""
        if name:
            model = self._by_name.get(name.strip())
        else:
            model = next((model for model in self if model.spec.kind == kind), None)
        if model is None and name == _OPENAI_DIARIZER:
            reason = "no model here tells speakers apart; use gpt-4o-transcribe"
            raise SlotstreamError(grpc.StatusCode.NOT_FOUND, f"{name} is not served: {reason}")
        if model is None:
            missing = f"model {name[:100]!r} is not" if name else f"no {kind} model is"
            served = ", ".join(model.name for model in self)
            raise SlotstreamError(grpc.StatusCode.NOT_FOUND, f"{missing} served; served: {served}")
        if kind not in (None, model.spec.kind):
            raise invalid(
                f"{model.name} is a {model.spec.kind} model; this call needs a {kind} one"
            )
        return model

    def describe(self, model: ServedModel, settings: Settings, replicas: int) -> models_pb2.Model:
        spec = model.spec
        names = [name for name, named in self._by_name.items() if named is model]
        described = models_pb2.Model(
            name=model.name,
            aliases=names[1:],
            kind=spec.kind,
            family=spec.family,
            abilities=spec.abilities,
            is_default=self._defaults[spec.kind] is model,
            ready_replicas=replicas,
            limits=models_pb2.ModelLimits(
                max_beams=model.max_beams,
                max_tokens=spec.max_target_positions,
                max_upload_bytes=settings.max_upload_bytes,
                max_message_bytes=min(MAX_MESSAGE_BYTES, settings.max_upload_bytes),
            ),
        )
        if isinstance(spec, SpeechSpec):
            described.languages.extend(spec.languages or ["en"])
            described.target_languages.extend(spec.target_languages)
            described.limits.max_audio_seconds = settings.max_audio_seconds
        else:
            described.limits.max_image_pixels = settings.max_image_pixels
        return described
