"""Streams Whisper and Canary transcripts and BLIP captions, in this process or over gRPC."""

from slotstream.client.asynchronous import AsyncClient
from slotstream.client.blocking import Client
from slotstream.client.reports import Eviction, Model, RunningRequest, Slot, Stats
from slotstream.client.results import (
    Caption,
    Committed,
    SpeechStarted,
    SpeechStopped,
    Turn,
    Done,
    Event,
    Retract,
    Segment,
    Started,
    TextDelta,
    Transcript,
    Word,
)
from slotstream.client.uploads import Clear, Commit
from slotstream.errors import SlotstreamError
from slotstream.library.engine import AsyncEngine, Engine
from slotstream.subtitles import to_srt, to_vtt

__all__ = [
    "AsyncClient",
    "AsyncEngine",
    "Caption",
    "Client",
    "Clear",
    "Commit",
    "Committed",
    "SpeechStarted",
    "SpeechStopped",
    "Turn",
    "Done",
    "Engine",
    "Event",
    "Eviction",
    "Model",
    "Retract",
    "RunningRequest",
    "Segment",
    "Slot",
    "SlotstreamError",
    "Started",
    "Stats",
    "TextDelta",
    "Transcript",
    "Word",
    "to_srt",
    "to_vtt",
]
