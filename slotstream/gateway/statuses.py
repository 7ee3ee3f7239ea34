"""The one place where an exception becomes the status that a client sees."""

import logging

import grpc

from slotstream.errors import SlotstreamError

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
