"""Decides who may call what."""

import hashlib
import time
from dataclasses import dataclass, field, replace

import grpc

from slotstream.errors import SlotstreamError
from slotstream.settings import Settings

_TRACE_CHARACTERS = 200


@dataclass(frozen=True)
class Caller:
    # A digest of the caller's key, or empty without one. Cached media belongs to one identity.
    identity: bytes = field(default=b"", repr=False)
    # When the caller stops waiting, on the clock of `time.monotonic`.
    deadline: float | None = None
    address: str = ""  # without its port
    trace: str = ""  # its X-Request-Id, for the log
    arrived_at: float = field(default_factory=time.monotonic, compare=False)

    @property
    def client(self) -> str:
        """Names whom the server is fair to: a key or, without one, an address."""
        return self.identity[:8].hex() or self.address

    def reached_from(self, address: str, trace: str) -> "Caller":
        return replace(self, address=address, trace=trace[:_TRACE_CHARACTERS])


class Keys:
    """Compares digests, so that the time of a comparison says nothing about a key."""

    def __init__(self, settings: Settings) -> None:
        self._ordinary = {_digest(key) for key in settings.api_keys}
        self._admin = _digest(settings.admin_key) if settings.admin_key else None

    def authenticate(self, key: str | None, admin: bool = False) -> Caller:
        identity = _digest(key or "")
        if identity == self._admin:
            return Caller(identity)
        if identity in self._ordinary:
            if admin:
                unset = "" if self._admin else ", and the server has none: set SLOTSTREAM_ADMIN_KEY"
                message = f"this call needs the admin key{unset}"
                raise SlotstreamError(grpc.StatusCode.PERMISSION_DENIED, message)
            return Caller(identity)
        if self._ordinary or (admin and self._admin):
            needed = "the admin key" if admin else "an API key"
            problem = "the key is not valid" if key else f"this call needs {needed}"
            message = f"{problem} (header `authorization: Bearer KEY`)"
            raise SlotstreamError(grpc.StatusCode.UNAUTHENTICATED, message)
        return Caller()


def bearer_key(authorization: str) -> str | None:
    scheme, _, key = authorization.partition(" ")
    return key.strip() if scheme.lower() == "bearer" else None


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
