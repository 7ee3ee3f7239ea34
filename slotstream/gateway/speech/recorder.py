"""Tells a file that is being recorded, and sent in pieces, from one that is being uploaded."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator

from slotstream.gateway.media.live import HEAD_BYTES, is_container, plays_as_it_arrives
from slotstream.gateway.requests import uploads
from slotstream.gateway.requests.tasks import cancel
from slotstream.settings import Settings

# An upload is taken for a recording if it is still open after this long, and no larger than this.
_SECONDS, _BYTES = 1.5, 256 << 10


@contextlib.asynccontextmanager
async def watch(
    chunks: AsyncIterator[bytes], settings: Settings
) -> AsyncIterator[tuple[bool, AsyncIterator[bytes]]]:
    """Yields whether the chunks are a browser's recording in progress, and all of them again."""
    arriving, head = uploads.with_timeout(chunks, settings.upload_timeout), b""
    loop = asyncio.get_running_loop()
    pending: asyncio.Task[bytes | None] = asyncio.ensure_future(anext(arriving, None))

    async def replay() -> AsyncGenerator[bytes, None]:
        received = len(head)
        yield head
        chunk = await pending
        while chunk is not None:
            uploads.check_size(received := received + len(chunk), settings)
            yield chunk
            chunk = await anext(arriving, None)

    try:
        deadline, recording = None, False
        while len(head) <= _BYTES and (len(head) < HEAD_BYTES or is_container(head)):
            await asyncio.wait([pending], timeout=deadline and deadline - loop.time())
            if (recording := not pending.done()) or (chunk := pending.result()) is None:
                break
            head += chunk
            pending = asyncio.ensure_future(anext(arriving, None))
            if deadline is None and len(head) >= HEAD_BYTES:
                deadline = loop.time() + _SECONDS
        async with contextlib.aclosing(replay()) as again:
            yield recording and plays_as_it_arrives(head), again
    finally:
        await cancel(pending)
