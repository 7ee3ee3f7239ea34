"""What a caller gets at the end: the answer of a unary call, or the status of a failure."""

import contextlib
import logging
from collections.abc import AsyncGenerator
from typing import Any

import grpc

from slotstream.errors import SlotstreamError
from slotstream_protos.v1.events_pb2 import Done, Event, Segment
from slotstream_protos.v1.speech_pb2 import Transcript
from slotstream_protos.v1.vision_pb2 import CaptionResponse

log = logging.getLogger(__name__)

# A status travels in a header, of which clients accept 8 kB; a character takes up to 12 bytes.
_MAX_CHARACTERS = 600
_Fields = dict[str, Any]


def status_of(error: BaseException, during: str) -> SlotstreamError:
    """Returns the client's error. Anything unforeseen is our bug: only the log gets its details."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, SlotstreamError):
        return SlotstreamError(error.code, " ".join(error.message.split())[:_MAX_CHARACTERS])
    log.error("%s failed", during, exc_info=error)
    message = f"{during} failed inside the server, whose log has the cause"
    return SlotstreamError(grpc.StatusCode.INTERNAL, message)


async def collect_transcript(events: AsyncGenerator[Event, None]) -> Transcript:
    segments, done, common = await _collect(events)
    detected = done.HasField("language_probability")
    return Transcript(
        text="".join(segment.text for segment in segments).strip(),
        language=done.language,
        language_probability=done.language_probability if detected else None,
        duration=done.duration,
        segments=segments,
        **common,
    )


async def collect_caption(events: AsyncGenerator[Event, None]) -> CaptionResponse:
    segments, _, common = await _collect(events)
    captions = sorted(segments, key=lambda segment: segment.window)
    return CaptionResponse(text=captions[0].text, captions=captions, **common)


async def _collect(events: AsyncGenerator[Event, None]) -> tuple[list[Segment], Done, _Fields]:
    """Returns the segments, Done, and the fields that both kinds of answer have."""
    async with contextlib.aclosing(events):
        started, *kept, last = [event async for event in events if not event.HasField("delta")]
    common: _Fields = {"request_id": started.started.request_id, "model": started.started.model}
    common |= {"finish_reason": last.done.finish_reason, "warnings": last.done.warnings}
    return [event.segment for event in kept if event.HasField("segment")], last.done, common
