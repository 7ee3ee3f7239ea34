"""Internal: each model family's adapter. No other part of the gateway knows a family."""

from collections.abc import Callable
from typing import Any

from slotstream.gateway.families.blip import BlipAdapter
from slotstream.gateway.families.canary import CanaryAdapter
from slotstream.gateway.families.whisper import WhisperAdapter
from slotstream.gateway.models import ServedModel

# Each takes a request's options, and is a SpeechAdapter or a VisionAdapter, by its spec's kind.
ADAPTERS: dict[str, Callable[[ServedModel, Any], Any]] = {
    "whisper": WhisperAdapter,
    "canary": CanaryAdapter,
    "blip": BlipAdapter,
}
