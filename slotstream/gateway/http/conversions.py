"""Files that the page cannot make by itself: subtitles, JSON and thumbnails. No model runs."""

import json
from typing import BinaryIO, Literal

from fastapi import APIRouter, HTTPException, Request, Response
from PIL import Image
from pydantic import TypeAdapter, ValidationError

from model_runtime.priority import Priority, Ticket
from slotstream import subtitles
from slotstream.client.records import transcript_record
from slotstream.client.results import Segment, Transcript, Word
from slotstream.gateway.http import forms
from slotstream.gateway.http.access import TheCaller, TheGateway
from slotstream.gateway.http.errors import BadField
from slotstream.gateway.media.image import ImageReader
from slotstream.gateway.requests.budget import MediaCalls

_Format = Literal["srt", "vtt", "json"]
_MEDIA_TYPES = {"srt": "application/x-subrip", "vtt": "text/vtt", "json": "application/json"}
_TRANSCRIPT = TypeAdapter(Transcript)
# An hour of speech with word times is about 1 MB.
MAX_TRANSCRIPT_BYTES = 16 << 20
# Parsed, JSON takes about this many times its size.
_PARSED_SIZE = 10
_LATEST_SECONDS = 1e7
_THUMBNAIL_PIXELS = 600  # on its longer side

router = APIRouter()


@router.post("/page/export")
async def export(
    request: Request, gateway: TheGateway, caller: TheCaller, cleanup: forms.Cleanup
) -> Response:
    """Takes a `Transcript` as JSON, and returns what `slotstream transcribe` writes for it."""
    form = await forms.receive(request, gateway, caller, cleanup)
    format, name = form.take("format", _Format, "srt"), form.take("name", str, "-")
    if (size := form.size or 0) > MAX_TRANSCRIPT_BYTES:
        raise HTTPException(413, f"the transcript is larger than {MAX_TRANSCRIPT_BYTES:,} bytes")
    ticket = Ticket(Priority.NORMAL, caller.client)
    async with gateway.reserve("transcribe", caller):
        with MediaCalls(gateway.budgets.threads) as calls:
            await gateway.budgets.memory.take_for_brief(_PARSED_SIZE * size, ticket, until=calls)
            text = await calls.run(ticket, _written, form.file, format, name)
    return Response(text, media_type=_MEDIA_TYPES[format])


@router.post("/page/thumbnail")
async def thumbnail(
    request: Request, gateway: TheGateway, caller: TheCaller, cleanup: forms.Cleanup
) -> Response:
    """Returns a small JPEG of any image that could be captioned."""
    form = await forms.receive(request, gateway, caller, cleanup, "caption")
    ticket = Ticket(Priority.NORMAL, caller.client)
    shape = _THUMBNAIL_PIXELS, Image.Resampling.BICUBIC, gateway.settings.max_image_pixels
    async with gateway.reserve("caption", caller):
        with MediaCalls(gateway.budgets.threads) as calls:
            reader = await calls.run(ticket, ImageReader, form.file, *shape)
            await gateway.budgets.memory.take_for_brief(reader.memory_bytes, ticket, until=calls)
            jpeg = await calls.run(ticket, reader.thumbnail)
    return Response(jpeg, media_type="image/jpeg")


def _written(file: BinaryIO, format: _Format, name: str) -> str:
    transcript = _read(file)
    if format == "json":
        return json.dumps(transcript_record(name, transcript), ensure_ascii=False) + "\n"
    return (subtitles.to_srt if format == "srt" else subtitles.to_vtt)(transcript.segments)


def _read(file: BinaryIO) -> Transcript:
    try:
        transcript = _TRANSCRIPT.validate_json(file.read())
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise BadField("file", f"is not a transcript: {where} {first['msg']}") from None
    timed: list[Segment | Word] = [*transcript.segments, *transcript.words]
    if not all(0 <= time < _LATEST_SECONDS for each in timed for time in (each.start, each.end)):
        raise BadField("file", "has a time that no recording has")
    return transcript
