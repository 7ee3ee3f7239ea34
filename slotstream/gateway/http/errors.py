"""Gives every failure OpenAI's error body and status, and cancels a call whose client is gone."""

import asyncio
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from grpc import StatusCode
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from slotstream.errors import SlotstreamError
from slotstream.gateway.http.access import anonymous
from slotstream.gateway.requests.results import status_of

_STATUSES = {
    StatusCode.INVALID_ARGUMENT: (400, "invalid_value"),
    StatusCode.UNAUTHENTICATED: (401, "invalid_api_key"),
    StatusCode.PERMISSION_DENIED: (403, "permission_denied"),
    StatusCode.NOT_FOUND: (404, "model_not_found"),
    StatusCode.ALREADY_EXISTS: (409, "request_id_in_use"),
    StatusCode.ABORTED: (409, "evicted"),
    StatusCode.RESOURCE_EXHAUSTED: (429, "rate_limit_exceeded"),
    StatusCode.UNAVAILABLE: (503, "unavailable"),
    StatusCode.DEADLINE_EXCEEDED: (504, "timeout"),
}
_CODES = {status: code for code, (status, _) in _STATUSES.items()}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    # OpenAI's SDKs retry a 409 unless told not to, which would undo an eviction.
    409: {"X-Should-Retry": "false"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "2"},
}


class BadField(HTTPException):
    """A form field that is missing, or that holds what it cannot."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(400, f"{name} {problem}")
        self.name = name


def install(app: FastAPI) -> None:
    for kind in (SlotstreamError, HTTPException, Exception):
        app.add_exception_handler(kind, _respond)


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    code = None
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    else:
        known = status_of(error, "the HTTP request")
        status, code = _STATUSES.get(known.code, (500, "internal_error"))
        message = known.message
    kind = "server_error" if status >= 500 else "invalid_request_error"
    body = {
        "message": message,
        "type": "rate_limit_error" if status == 429 else kind,
        "param": error.name if isinstance(error, BadField) else None,
        "code": code,
    }
    return status, {"error": body}


def as_status(error: Exception) -> Exception:
    """Gives the framework's own refusals the gRPC status under which they are counted."""
    if not isinstance(error, HTTPException):
        return error
    return SlotstreamError(_CODES.get(error.status_code, StatusCode.INVALID_ARGUMENT), error.detail)


async def _respond(request: Request, error: Exception) -> Response:
    call = f"{request.scope.get('method', 'GET')} {request.scope['path']}"
    noted = request.app.state.gateway.note_failure(call, anonymous(request), as_status(error))
    status, body = describe(error if isinstance(error, HTTPException) else noted)
    own = error.headers if isinstance(error, HTTPException) else None
    return JSONResponse(body, status, own or _HEADERS.get(status))


class CancelOnDisconnect:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        body_read = asyncio.Event()
        answered = False

        async def receive_body() -> Message:
            if not body_read.is_set():
                message = await receive()
                if not message.get("more_body"):
                    body_read.set()
                if message["type"] == "http.request":
                    return message
            # What follows the body is the watcher's to hear.
            return await asyncio.Future[Message]()

        async def send_answer(message: Message) -> None:
            nonlocal answered
            answered = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        async def watch() -> None:
            await body_read.wait()
            await receive()
            if not answered:
                handler.cancel()

        async def handle() -> None:
            try:
                await self._app(scope, receive_body, send_answer)
            finally:
                watcher.cancel()

        async with asyncio.TaskGroup() as tasks:
            watcher = tasks.create_task(watch())
            handler = tasks.create_task(handle())
