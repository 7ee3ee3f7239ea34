"""How the encoder's and the decoder's failures become gRPC statuses."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any, TypeAlias

import grpc

from cache_daemon.writer import StaleLease

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"


@contextlib.asynccontextmanager
async def statuses(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except StaleLease as error:
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
    except ValueError as error:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
    except ConnectionError as error:
        await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
