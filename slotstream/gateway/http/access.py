"""Who is calling, and whether they may.

A server without keys trusts whoever can reach it. A browser lets any page that it shows reach
it too, so such a server also looks at where a browser says that a request comes from.
"""

import ipaddress
from typing import Annotated

from fastapi import Depends, HTTPException
from starlette.requests import HTTPConnection

from slotstream.gateway.auth import Caller, bearer_key
from slotstream.gateway.core import Gateway


async def _gateway(connection: HTTPConnection) -> Gateway:
    gateway: Gateway = connection.app.state.gateway
    return gateway


TheGateway = Annotated[Gateway, Depends(_gateway)]


def authenticate(connection: HTTPConnection, gateway: Gateway, key: str | None) -> Caller:
    if not gateway.settings.api_keys:
        _refuse_other_origins(connection)
    return _from(connection, gateway.authenticate(key))


def anonymous(connection: HTTPConnection) -> Caller:
    return _from(connection, Caller())


def _from(connection: HTTPConnection, caller: Caller) -> Caller:
    address = connection.client.host if connection.client else ""
    return caller.reached_from(address, connection.headers.get("x-request-id", ""))


async def _caller(connection: HTTPConnection, gateway: TheGateway) -> Caller:
    return authenticate(connection, gateway, _bearer(connection))


TheCaller = Annotated[Caller, Depends(_caller)]


async def require_admin(connection: HTTPConnection, gateway: TheGateway) -> None:
    gateway.authenticate(_bearer(connection), admin=True)
    if not gateway.settings.admin_key:
        _refuse_other_origins(connection)
        _refuse_other_names(connection)


def _bearer(connection: HTTPConnection) -> str | None:
    return bearer_key(connection.headers.get("authorization", ""))


def _refuse_other_origins(connection: HTTPConnection) -> None:
    origin = connection.headers.get("origin")
    if origin is not None and origin.partition("://")[2] != connection.headers.get("host"):
        raise HTTPException(403, "a server without keys takes no requests from other sites' pages")


def _refuse_other_names(connection: HTTPConnection) -> None:
    """A site can point its own name at this machine, and is then of the same origin."""
    try:
        if connection.url.hostname != "localhost":
            ipaddress.ip_address(connection.url.hostname or "")
    except ValueError:
        raise HTTPException(
            403, "without an admin key, open this page at localhost or at an IP address"
        ) from None
