"""What a caller gets at the end: the answer of a unary call, or the status of a failure."""

import logging
from collections.abc import AsyncIterator

import grpc

from slotstream.errors import SlotstreamError
from slotstream.gateway.requests.tasks import closing
from slotstream_protos.v1.events_pb2 import Done, Event, Segment, Started
from slotstream_protos.v1.speech_pb2 import Transcript
from slotstream_protos.v1.vision_pb2 import CaptionResponse

log = logging.getLogger(__name__)

# A status travels in a header, of which clients accept 8 kB; a character takes up to 12 bytes.
_MAX_CHARACTERS = 600


def status_of(error: BaseException, during: str) -> SlotstreamError:
    """Anything unforeseen is our own bug: the log gets its details, and the client does not."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, SlotstreamError):
        return SlotstreamError(error.code, " ".join(error.message.split())[:_MAX_CHARACTERS])
    log.error("%s failed", during, exc_info=error)
    return SlotstreamError(
        grpc.StatusCode.INTERNAL, f"{during} failed inside the server, whose log has the cause"
    )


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
