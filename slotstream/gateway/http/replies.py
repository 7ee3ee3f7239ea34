"""Turns a request's events into a response: whole, or as server-sent events."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import asdict
from typing import Any
from urllib.parse import quote

from fastapi import Response
from fastapi.responses import StreamingResponse

from slotstream.client.messages import read_event
from slotstream.errors import SlotstreamError
from slotstream.gateway.http import errors
from slotstream_protos.v1.events_pb2 import Event

Json = dict[str, Any]

# Proxies refuse a response whose headers pass 4 kB.
_WARNINGS_IN_HEADERS = 4
_WARNING_CHARACTERS = 500


def event_json(message: Event) -> Json:
    """An event with the fields that it has in the Python client."""
    event = read_event(message)
    assert event is not None
    return {"type": message.WhichOneof("event"), **asdict(event)}


def with_headers(response: Response, request_id: str, warnings: Sequence[str]) -> Response:
    response.headers["X-Request-Id"] = request_id
    for warning in warnings[:_WARNINGS_IN_HEADERS]:
        text = quote(warning, safe=" !'(),:;=/", errors="replace")[:_WARNING_CHARACTERS].strip()
        response.headers.append("X-Slotstream-Warning", text)
    return response


async def stream(
    events: AsyncGenerator[Event, None],
    translate: Callable[[Event], Json | None],
    cleanup: AsyncExitStack,
    warnings: Sequence[str],
) -> Response:
    cleanup.push_async_callback(events.aclose)
    # The event after Started shows that the media could be read. Until then, an error can still
    # have its own HTTP status.
    first = [await anext(events), await anext(events)]

    async def body() -> AsyncIterator[str]:
        for event in first:
            yield _frame(translate(event))
        try:
            async for event in events:
                yield _frame(translate(event))
        except SlotstreamError as error:
            yield _frame({"type": "error", **errors.describe(error)[1]})

    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    response = StreamingResponse(body(), headers=headers, media_type="text/event-stream")
    return with_headers(response, first[0].started.request_id, warnings)


def _frame(data: Json | None) -> str:
    return "" if data is None else f"data: {json.dumps(data)}\n\n"
