"""Captions one image for each of its prompts, on one lease and one encoder pass."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

from slotstream.gateway.jobs import Job, cancel
from slotstream.gateway.leases import Lease
from slotstream.gateway.media.image import read_image
from slotstream.gateway.requests import Request
from slotstream.gateway.vision.draft import Draft
from slotstream.gateway.vision.options import Options
from slotstream_protos.v1.events_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    Done,
    Event,
    Retract,
)

_Send = Callable[[Event], None]

# Huge images wait for each other in their threads, which uploads and speech must not need.
_image_threads = ThreadPoolExecutor(thread_name_prefix="image")


async def caption(
    request: Request, options: Options, file: BinaryIO
) -> AsyncGenerator[Event, None]:
    """Every event after Started. A prompt's window is its place among the prompts."""
    warnings: list[str] = []
    read = functools.partial(
        read_image,
        file,
        size=options.spec.image_size,
        resample=options.spec.resample,
        max_pixels=request.settings.max_image_pixels,
        warn=warnings.append,
    )
    pixels = await asyncio.wrap_future(_image_threads.submit(read))
    captions = _Captions(request, options)
    # The limits on prompts and tokens bound what waits for a slow reader.
    job = Job[Event](functools.partial(captions.write, pixels.tobytes()))
    try:
        async for event in job.results():
            yield event
    finally:
        await cancel(job.task)
    cut = [draft for draft in captions.drafts if draft.finish and not draft.finish.stopped]
    warnings += [_cut_warning(draft, options) for draft in cut]
    reason = FINISH_REASON_LENGTH if cut else FINISH_REASON_STOP
    yield Event(done=Done(finish_reason=reason, warnings=warnings))


class _Captions:
    def __init__(self, request: Request, options: Options) -> None:
        self._request = request
        self._options = options
        self._segments_sent = 0
        self.drafts = [self._new_draft(window) for window in range(len(options.prompts))]

    async def write(self, pixels: bytes, send: _Send) -> None:
        beams = self._options.beams
        async for attempt in self._request.attempts():
            with attempt:
                drafts = self._restart_unfinished(send)
                at_once = min(len(drafts), max(self._request.model.max_beams // beams, 1))
                async with self._request.lease(pixels, sequences=at_once * beams) as lease:
                    await lease.encode()
                    waiting = iter(drafts)
                    try:
                        async with asyncio.TaskGroup() as group:
                            for first in range(0, at_once * beams, beams):
                                group.create_task(self._decode_in_turn(lease, first, waiting, send))
                    except ExceptionGroup as failures:
                        raise failures.exceptions[0] from None

    async def _decode_in_turn(
        self, lease: Lease, first: int, waiting: Iterator[Draft], send: _Send
    ) -> None:
        """Takes the next waiting caption whenever the sequences from `first` on are free."""
        for draft in waiting:
            responses = lease.decode(draft.prompt.tokens, draft.prompt.params, first)
            async with contextlib.aclosing(responses):
                async for response in responses:
                    if delta := draft.add(response):
                        send(Event(delta=delta))
            self._send_segments_in_order(send)

    def _send_segments_in_order(self, send: _Send) -> None:
        for draft in self.drafts[self._segments_sent :]:
            if draft.finish is None:
                break
            send(Event(segment=draft.segment))
            self._segments_sent += 1

    def _restart_unfinished(self, send: _Send) -> list[Draft]:
        for window, draft in enumerate(self.drafts):
            if draft.finish is None and draft.segment.tokens:
                send(Event(retract=Retract(window=window, reason="revised")))
                self.drafts[window] = self._new_draft(window)
        return [draft for draft in self.drafts if draft.finish is None]

    def _new_draft(self, window: int) -> Draft:
        return Draft(self._request.model.tokenizer, self._options.prompts[window], window)


def _cut_warning(draft: Draft, options: Options) -> str:
    which = f"caption {draft.segment.window}" if len(options.prompts) > 1 else "the caption"
    count = len(draft.segment.tokens)
    full = len(draft.prompt.tokens) + count >= options.spec.max_target_positions
    limit = "the model's limit" if full else "max_new_tokens"
    return f"{which} was cut after {count} tokens, at {limit}"
