"""Receives a client's chunks, within the limits of size and time."""

import asyncio
import contextlib
import errno
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator
from typing import BinaryIO, TypeVar, cast

import grpc

from slotstream.errors import SlotstreamError, invalid
from slotstream.gateway.requests.budget import MediaMemory
from slotstream.settings import Settings

T = TypeVar("T")

# The largest file in one message. The message may be a little larger, for its options.
MAX_MESSAGE_BYTES = 32 << 20
# The most audio in one event of a socket, which is OpenAI's limit.
MAX_APPEND_BYTES = 15 << 20
# Far more than a model can read, and little enough to tokenise at once.
MAX_OPTIONS_BYTES = 64 << 10
# Up to this much stays in memory.
_SMALL_FILE_BYTES = 1 << 20
_CANCELLATION_SECONDS = 0.5
_OUT_OF_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMFILE, errno.ENFILE}


def stalled(seconds: float) -> SlotstreamError:
    message = f"the upload stalled: nothing arrived for {seconds:g} s"
    return SlotstreamError(grpc.StatusCode.DEADLINE_EXCEEDED, message)


def too_slow(seconds: float) -> SlotstreamError:
    message = f"the request took longer than the server's limit of {seconds:g} s"
    return SlotstreamError(grpc.StatusCode.DEADLINE_EXCEEDED, message)


def unstorable(error: OSError) -> SlotstreamError:
    message = f"the server cannot store the upload: {error.strerror}"
    return SlotstreamError(grpc.StatusCode.RESOURCE_EXHAUSTED, message)


def check_size(size: int, settings: Settings) -> None:
    if size > (limit := settings.max_upload_bytes):
        raise invalid(f"the file is larger than the limit of {limit:,} bytes (max_upload_bytes)")


async def with_timeout(chunks: AsyncIterator[T], seconds: float) -> AsyncGenerator[T, None]:
    """The same chunks, unless one takes too long. Empty ones do not count as progress."""
    while True:
        try:
            async with asyncio.timeout(seconds):
                while (chunk := await anext(chunks, None)) == b"":
                    pass
        except TimeoutError:
            raise stalled(seconds) from None
        if chunk is None:
            return
        yield chunk


def room_in_memory(size: int | None, memory: MediaMemory, until: contextlib.ExitStack) -> int:
    """Returns the bytes up to which an upload may stay out of a file. 0 would mean any number."""
    wanted = size or _SMALL_FILE_BYTES
    return wanted if wanted <= _SMALL_FILE_BYTES and memory.uploads.take_now(wanted, until) else 1


@contextlib.asynccontextmanager
async def spool(
    chunks: AsyncIterator[bytes], size: int | None, settings: Settings, memory: MediaMemory
) -> AsyncIterator[BinaryIO]:
    """Yields the whole upload. A large one is in a file with no name, so never left behind."""
    # Closing a file on a full disk fails too, so that error is caught outside it.
    try:
        with contextlib.ExitStack() as held:
            kept = room_in_memory(size, memory, until=held)
            file = cast(BinaryIO, held.enter_context(tempfile.SpooledTemporaryFile(kept)))
            await _receive(chunks, size, settings, file)
            yield file
    except OSError as error:
        if error.errno not in _OUT_OF_ROOM:
            raise
        raise unstorable(error) from error


async def _receive(
    chunks: AsyncIterator[bytes], size: int | None, settings: Settings, file: BinaryIO
) -> None:
    received = 0
    async with contextlib.aclosing(with_timeout(chunks, settings.upload_timeout)) as arriving:
        async for chunk in arriving:
            received += len(chunk)
            check_size(received, settings)
            if size is not None and received > size:
                raise invalid(f"the upload is longer than the {size:,} bytes announced")
            if received <= _SMALL_FILE_BYTES:
                file.write(chunk)
            else:
                await asyncio.to_thread(file.write, chunk)
    file.seek(0)
    if size is not None and received < size:
        # A cancelled call ends its input first. If that is the cause, let it be the one recorded.
        await asyncio.sleep(_CANCELLATION_SECONDS)
        raise invalid(f"the upload ended after {received:,} of the {size:,} bytes announced")
