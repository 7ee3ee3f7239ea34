"""The one line that the log has for each call. It holds no media, transcript or key."""

import logging
from typing import Any

from slotstream.errors import SlotstreamError
from slotstream.gateway.auth import Caller
from slotstream.gateway.requests.request import Request

log = logging.getLogger(__name__)

_STAGES = ("upload", "media", "queue", "encode", "decode", "align")


def log_end(request: Request) -> None:
    error, stages = request.error, request.stages
    status, age = error.code.name if error else "OK", request.age
    seconds = {name: round(stages[name], 3) for name in _STAGES if name in stages}
    fields = {
        "request_id": request.id,
        "status": status,
        "kind": request.kind,
        "model": request.model.name,
        "priority": request.ticket.priority.name.lower(),
        "seconds": round(age, 3),
        "stages": seconds,
        "tokens": request.tokens,
        "audio_seconds": round(request.audio_seconds, 3),
    }
    what = f"{request.kind} on {request.model.name}, {age:.3f} s, {request.tokens} tokens"
    times = "".join(f" {name}={each:.3f}" for name, each in seconds.items())
    _log(f"request {request.id} ended {status}: {what}", times, request.caller, error, fields)


def log_rejection(call: str, caller: Caller, error: SlotstreamError) -> None:
    """For a call that failed before it became a request. `call` may be any path."""
    fields = {"call": call[:200], "status": error.code.name}
    _log(f"call {call[:200]!r} was rejected, {error.code.name}", "", caller, error, fields)


def _log(
    text: str, details: str, caller: Caller, error: SlotstreamError | None, fields: dict[str, Any]
) -> None:
    """What a caller has sent is quoted, so that it cannot pass for another line."""
    if error:
        text, fields["error"] = f"{text} ({error.message!r})", error.message
    if caller.address:
        details, fields["address"] = f"{details} address={caller.address!r}", caller.address
    if caller.trace:
        details, fields["x_request_id"] = f"{details} x-request-id={caller.trace!r}", caller.trace
    log.info("%s%s", text, details and f";{details}", extra={"fields": fields})
