"""Receives a multipart upload, within the gateway's queue, size and time limits."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, ExitStack, aclosing
from functools import cache
from typing import Annotated, Any, get_args, get_origin

from fastapi import Depends, HTTPException, Request
from pydantic import TypeAdapter, ValidationError
from python_multipart.multipart import parse_options_header
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from slotstream.client.options import CaptionOptions, TranscribeOptions
from slotstream.errors import SlotstreamError
from slotstream.gateway.auth import Caller
from slotstream.gateway.core import Gateway
from slotstream.gateway.http.errors import BadField
from slotstream.gateway.requests import uploads
from slotstream.gateway.requests.request import Kind
from slotstream.gateway.requests.uploads import MAX_OPTIONS_BYTES
from slotstream.settings import Settings

_MAX_FIELDS = 256
# What a body may hold besides its file: the fields, and each part's headers.
_FRAMING_BYTES = 2 * MAX_OPTIONS_BYTES
_CHUNK_BYTES = 1 << 20
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


async def _cleanup() -> AsyncIterator[AsyncExitStack]:
    async with AsyncExitStack() as stack:
        yield stack


# Closed once the response has been sent, or broken off.
Cleanup = Annotated[AsyncExitStack, Depends(_cleanup)]


class _FormParser(MultiPartParser):
    def on_headers_finished(self) -> None:
        """The part called `file` is one, although many clients give it no file name."""
        part = self._current_part
        _, given = parse_options_header(part.content_disposition)
        if given.get(b"name") == b"file" and b"filename" not in given:
            part.content_disposition = b'form-data; name="file"; filename="file"'
        super().on_headers_finished()


class Form:
    """One file, and fields that are taken out as they are understood."""

    def __init__(self, data: FormData) -> None:
        file = data.get("file")
        if not isinstance(file, UploadFile):
            raise BadField("file", "is missing: send it as a file part (with curl, -F file=@PATH)")
        self.size = file.size
        self.file = file.file
        self._file = file
        self._fields: dict[str, list[str]] = {}
        for name, value in data.multi_items():
            if isinstance(value, str) and value:
                self._fields.setdefault(name.partition("[")[0], []).append(value)

    async def chunks(self) -> AsyncIterator[bytes]:
        while chunk := await self._file.read(_CHUNK_BYTES):
            yield chunk
        await self._file.close()

    def take(self, name: str, kind: Any, default: Any = None) -> Any:
        if name not in self._fields:
            return default
        values = self._fields.pop(name)
        repeats = any(get_origin(choice) is Sequence for choice in (kind, *get_args(kind)))
        try:
            return _adapter(kind).validate_python(values if repeats else values[-1])
        except ValidationError as error:
            problem = error.errors()[0]["msg"].removeprefix("Input ")
            raise BadField(name, f"{problem}, not {', '.join(values)[:100]!r}") from None

    def take_options(self, known: type[TranscribeOptions | CaptionOptions]) -> dict[str, Any]:
        """The Python client's keyword arguments, under the same names."""
        kinds = known.__annotations__.items()
        return {name: self.take(name, kind) for name, kind in kinds if name != "timeout"}

    def warnings(self) -> list[str]:
        """Programs written for other servers send fields of their own, and must still work."""
        return [f"the field {name[:40]!r} is unknown, and was ignored" for name in self._fields]


async def receive(
    request: Request,
    gateway: Gateway,
    caller: Caller,
    cleanup: AsyncExitStack,
    kind: Kind = "transcribe",
) -> Form:
    """Reads the form. The file is spooled before the options are known: they may follow it."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise BadField("file", "is missing: the body must be multipart/form-data")
    length = int(request.headers.get("content-length", 0))
    _check_size(length - _FRAMING_BYTES, gateway.settings)
    async with gateway.reserve(kind, caller), aclosing(_body(request, gateway.settings)) as body:
        parser = _FormParser(
            request.headers,
            body,
            max_files=1,
            max_fields=_MAX_FIELDS,
            max_part_size=MAX_OPTIONS_BYTES,
        )
        held = cleanup.enter_context(ExitStack())
        parser.spool_max_size = uploads.room_in_memory(length, gateway.budgets.memory, until=held)
        try:
            data = await parser.parse()
        except MultiPartException as error:
            raise HTTPException(400, f"the form cannot be read: {error.message}") from None
        except OSError as error:
            raise uploads.unstorable(error) from error
        cleanup.push_async_callback(data.close)
    form = Form(data)
    _check_size(form.size or 0, gateway.settings)
    return form


async def _body(request: Request, settings: Settings) -> AsyncGenerator[bytes, None]:
    received = 0
    async for chunk in uploads.with_timeout(request.stream(), settings.upload_timeout):
        received += len(chunk)
        _check_size(received - _FRAMING_BYTES, settings)
        yield chunk


def _check_size(size: int, settings: Settings) -> None:
    try:
        uploads.check_size(size, settings)
    except SlotstreamError as error:
        raise HTTPException(413, error.message) from None
