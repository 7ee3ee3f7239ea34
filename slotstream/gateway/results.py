"""Folds a request's events into the answer of a unary call."""

from collections.abc import AsyncIterator

from slotstream.gateway.runs import closing
from slotstream_protos.v1.events_pb2 import Done, Event, Segment, Started
from slotstream_protos.v1.speech_pb2 import Transcript
from slotstream_protos.v1.vision_pb2 import CaptionResponse


async def collect_transcript(events: AsyncIterator[Event]) -> Transcript:
    started, segments, done = await _collect(events)
    detected = done.HasField("language_probability")
    return Transcript(
        text="".join(segment.text for segment in segments).strip(),
        language=done.language,
        language_probability=done.language_probability if detected else None,
        duration=done.duration,
        segments=segments,
        finish_reason=done.finish_reason,
        warnings=done.warnings,
        request_id=started.request_id,
        model=started.model,
    )


async def collect_caption(events: AsyncIterator[Event]) -> CaptionResponse:
    started, segments, done = await _collect(events)
    captions = sorted(segments, key=lambda segment: segment.window)
    return CaptionResponse(
        text=captions[0].text,
        captions=captions,
        finish_reason=done.finish_reason,
        warnings=done.warnings,
        request_id=started.request_id,
        model=started.model,
    )


async def _collect(events: AsyncIterator[Event]) -> tuple[Started, list[Segment], Done]:
    async with closing(events):
        kept = [event async for event in events if event.WhichOneof("event") != "delta"]
    segments = [event.segment for event in kept if event.HasField("segment")]
    return kept[0].started, segments, kept[-1].done
