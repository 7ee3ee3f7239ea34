"""Streams Whisper and Canary transcripts and BLIP captions, in this process or over gRPC."""

from slotstream.client.asynchronous import AsyncClient
from slotstream.client.blocking import Client
from slotstream.client.reports import Eviction, Model, RunningRequest, Slot, Stats
from slotstream.client.results import (
    Caption,
    Committed,
    Done,
    Event,
    Retract,
    Segment,
    SpeechStarted,
    SpeechStopped,
    Started,
    TextDelta,
    Transcript,
    Turn,
    Word,
)
from slotstream.client.uploads import Clear, Commit
from slotstream.errors import SlotstreamError
from slotstream.library.engine import AsyncEngine, Engine
from slotstream.subtitles import SubtitleWriter, to_srt, to_text, to_vtt

__all__ = [
    "AsyncClient",
    "AsyncEngine",
    "Caption",
    "Clear",
    "Client",
    "Commit",
    "Committed",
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
    "SpeechStarted",
    "SpeechStopped",
    "Started",
    "Stats",
    "SubtitleWriter",
    "TextDelta",
    "Transcript",
    "Turn",
    "Word",
    "to_srt",
    "to_text",
    "to_vtt",
]
