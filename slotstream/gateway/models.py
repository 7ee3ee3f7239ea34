"""The served models, and the names by which requests find them."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import grpc
from tokenizers import Tokenizer

from model_runtime.checkpoint import open_checkpoint
from model_runtime.config import MAX_BEAMS, ModelSpec, SpeechSpec
from slotstream.errors import SlotstreamError, invalid
from slotstream.gateway.cluster.directory import LOADED, ModelState, ModelStatus, Order
from slotstream.gateway.requests.uploads import MAX_MESSAGE_BYTES
from slotstream.settings import Settings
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
    status: ModelStatus = LOADED  # as the supervisor last gave it
    order: Order = LOADED.order  # the latest, which may be this gateway's own
    dormant: bool = False  # It has no replica by design, so a request waits for a load.
    used_at: float = field(default_factory=time.monotonic)

    @property
    def max_beams(self) -> int:
        return min(MAX_BEAMS, self.max_sequences or MAX_BEAMS)

    @property
    def state(self) -> ModelState:
        if self.order > self.status.order:
            return "loading" if self.order.served else "unloading"
        return self.status.state

    def follow(self, status: ModelStatus) -> None:
        self.status, self.order = status, max(self.order, status.order)
        self.dormant |= status.state != "loaded"

    def check_load(self, since: Order) -> None:
        """Raises if a load has failed since that order."""
        if self.status.failure and self.status.order > since:
            message = f"{self.name} could not be loaded: {self.status.failure}"
            raise SlotstreamError(grpc.StatusCode.UNAVAILABLE, message)


class ModelRegistry:
    """Holds every model that the operator has listed, whether it is served or not."""

    def __init__(self, settings: Settings) -> None:
        """Blocks while it reads, or downloads, each model's config and tokenizer."""
        self._models: list[ServedModel] = []
        for entry in (entries := settings.listed_models):
            checkpoint = open_checkpoint(entry.checkpoint, weights=False)
            self._models.append(
                model := ServedModel(entry.name, checkpoint.spec, checkpoint.tokenizer)
            )
            if entry in settings.loadable:
                model.order = Order(0, served=settings.idle_unload is not None)
                model.follow(ModelStatus(model.order, "idle" if model.order.served else "unloaded"))
        self._by_name = {model.name: model for model in self._models}
        for entry, model in zip(entries, self._models, strict=True):
            if not Path(entry.source).expanduser().is_dir():  # Callers are not told our paths.
                self._by_name.setdefault(entry.source, model)

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models)

    def served(self) -> list[ServedModel]:
        return [model for model in self if model.order.served]

    def listed(self, name: str) -> ServedModel:
        """Returns the model of this name, even if it is unloaded."""
        if (model := self._names().get(name.strip())) is None:
            listed = ", ".join(model.name for model in self)
            message = (
                f"model {name[:100]!r} is not among this server's models or loadable: {listed}"
            )
            raise SlotstreamError(grpc.StatusCode.NOT_FOUND, message)
        return model

    def find(self, name: str, kind: str | None = None) -> ServedModel:
        """Returns a served model. An empty name means the first of the kind."""
        model = self._names().get(name.strip()) if name else self._default(kind)
        if model is None and name == _OPENAI_DIARIZER:
            reason = "no model here tells speakers apart; use gpt-4o-transcribe"
            raise SlotstreamError(grpc.StatusCode.NOT_FOUND, f"{name} is not served: {reason}")
        if model is None or not model.order.served:
            missing = f"model {name[:100]!r} is not" if name else f"no {kind} model is"
            until = f" until `slotstream models load {model.name}`" if model else ""
            served = ", ".join(model.name for model in self.served()) or "none"
            message = f"{missing} served{until}; served: {served}"
            raise SlotstreamError(grpc.StatusCode.NOT_FOUND, message)
        if kind not in (None, model.spec.kind):
            raise invalid(
                f"{model.name} is a {model.spec.kind} model; this call needs a {kind} one"
            )
        return model

    def describe(self, model: ServedModel, settings: Settings, replicas: int) -> models_pb2.Model:
        spec = model.spec
        names = [name for name, named in self._names().items() if named is model]
        described = models_pb2.Model(
            name=model.name,
            aliases=names[1:],
            kind=spec.kind,
            family=spec.family,
            abilities=spec.abilities,
            is_default=self._default(spec.kind) is model,
            state=model.state,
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

    def _default(self, kind: str | None) -> ServedModel | None:
        return next((model for model in self.served() if model.spec.kind == kind), None)

    def _names(self) -> dict[str, ServedModel]:
        speech = self._default("speech")
        free = (name for name in _OPENAI_NAMES if name not in self._by_name)
        return self._by_name | (dict.fromkeys(free, speech) if speech else {})
