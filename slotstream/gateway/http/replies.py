"""Turns a request's events into a response: whole, or as server-sent events."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import asdict
from typing import Any
from urllib.parse import quote

from fastapi import Response
from fastapi.responses import StreamingResponse
from tokenizers import Tokenizer

from slotstream.client.messages import read_event
from slotstream.errors import SlotstreamError
from slotstream.gateway.http import errors
from slotstream.gateway.requests.tasks import cancel
from slotstream.gateway.text.detokenizer import token_texts
from slotstream_protos.v1.events_pb2 import Event

Json = dict[str, Any]

# Proxies refuse a response whose headers pass 4 kB.
_WARNINGS_IN_HEADERS = 4
_WARNING_CHARACTERS = 500
# Load balancers close a connection that has been quiet for a minute.
HEARTBEAT_SECONDS = 15.0


def event_json(message: Event) -> Json:
    """An event with the fields that it has in the Python client."""
    event = read_event(message)
    assert event is not None
    return {"type": message.WhichOneof("event"), **asdict(event)}


def token_logprobs(
    tokenizer: Tokenizer, tokens: Sequence[int], logprobs: Sequence[float]
) -> list[Json]:
    """Returns OpenAI's `logprobs`."""
    pairs = zip(token_texts(tokenizer, tokens), logprobs, strict=True)
    return [{"token": text, "logprob": lp, "bytes": list(text.encode())} for text, lp in pairs]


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
    started = await anext(events)
    beats = _with_heartbeats(events)
    cleanup.push_async_callback(beats.aclose)
    # The event after Started shows that the media could be read. Until then, or the first
    # heartbeat, an error can still have its own HTTP status.
    second = await anext(beats)

    def frame(event: Event | None) -> str:
        return _frame(translate(event)) if event else ": waiting\n\n"

    async def body() -> AsyncIterator[str]:
        yield frame(started) + frame(second)
        try:
            async for event in beats:
                yield frame(event)
        except SlotstreamError as error:
            yield _frame({"type": "error", **errors.describe(error)[1]})

    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    response = StreamingResponse(body(), headers=headers, media_type="text/event-stream")
    return with_headers(response, started.started.request_id, warnings)


async def _with_heartbeats(events: AsyncIterator[Event]) -> AsyncGenerator[Event | None, None]:
    """The same events, and None at a steady interval: not every event is sent on."""
    now = asyncio.get_running_loop().time
    due = now() + HEARTBEAT_SECONDS
    while True:
        upcoming = asyncio.ensure_future(anext(events, None))
        try:
            while not (await asyncio.wait([upcoming], timeout=due - now()))[0]:
                yield None
                due = now() + HEARTBEAT_SECONDS
        finally:
            await cancel(upcoming)
        if (event := upcoming.result()) is None:
            return
        yield event


def _frame(data: Json | None) -> str:
    return "" if data is None else f"data: {json.dumps(data)}\n\n"
