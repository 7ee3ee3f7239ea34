"""How the three services' calls end."""

import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeAlias

import grpc

from cache_daemon.writer import StaleLease

log = logging.getLogger(__name__)

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"


def when_done(context: Context, callback: Callable[[], None]) -> None:
    """Calls back however the call ends. A `finally` in a streaming handler would not run if the
    handler were left at a `yield`."""
    context.add_done_callback(lambda _: callback())  # type: ignore[arg-type]


@contextlib.asynccontextmanager
async def statuses(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except StaleLease as error:
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
    except ValueError as error:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
    except ArithmeticError as error:
        log.error("A request failed: %s", error)
        # Not INTERNAL, which gRPC itself gives for a broken connection.
        await context.abort(grpc.StatusCode.OUT_OF_RANGE, str(error))
    except ConnectionError as error:
        await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
