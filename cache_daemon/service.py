"""Starts the cache daemon, and serves any of the three services, by gRPC or in its process."""

import asyncio
import contextlib
import logging
import re
from collections.abc import AsyncGenerator, Callable, Iterator
from types import ModuleType
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message_factory import GetMessageClass

from cache_daemon.daemon import CacheService, LeaseEvicted
from cache_daemon.memory import free_memory, plan_memory
from cache_daemon.writer import StaleLease
from model_runtime.checkpoint import open_checkpoint
from model_runtime.config import InvalidInput, ReplicaConfig
from model_runtime.devices import choose_runtime
from slotstream_protos.internal import cache_pb2
from slotstream_protos.transport import (
    IN_PROCESS,
    CallFailed,
    Multiplexer,
    RunningService,
    listen,
    listen_in_process,
)

log = logging.getLogger(__name__)

_STATUSES = {
    InvalidInput: grpc.StatusCode.INVALID_ARGUMENT,
    StaleLease: grpc.StatusCode.FAILED_PRECONDITION,
    LeaseEvicted: grpc.StatusCode.ABORTED,
    ConnectionError: grpc.StatusCode.UNAVAILABLE,
}


async def start(config: ReplicaConfig, host: str, token: str) -> RunningService:
    broken: asyncio.Future[str] = asyncio.get_running_loop().create_future()
    daemon = await asyncio.to_thread(_allocate, config, broken)
    running = await serve(daemon, cache_pb2, broken, host, token, contextlib.AsyncExitStack())

    async def stop() -> None:
        daemon.close()  # First, or it would kill the writers whose connections it breaks.
        await running.stop()

    return RunningService(running.address, broken, stop)


def _allocate(config: ReplicaConfig, broken: asyncio.Future[str]) -> CacheService:
    runtime = choose_runtime(config)
    spec = open_checkpoint(config.source, weights=False).spec
    plan = plan_memory(config, spec, runtime, free_memory(runtime))
    log.info("%s on %s in %s: %s", config.name, runtime.device, runtime.precision, plan.describe())
    return CacheService(config, plan.layout, runtime, broken)


async def serve(
    core: object,
    proto: ModuleType,
    broken: asyncio.Future[str],
    host: str,
    token: str,
    stack: contextlib.AsyncExitStack,
) -> RunningService:
    """Serves the core's methods as the calls in `proto`. Stopping the service unwinds `stack`."""
    dispatcher = Dispatcher(core, broken)
    if host == IN_PROCESS:
        address = stack.enter_context(listen_in_process(dispatcher))
        return RunningService(address, broken, stack.pop_all().aclose)
    (service,) = proto.DESCRIPTOR.services_by_name.values()
    handlers = {method.name: _grpc_handler(dispatcher, method) for method in service.methods}
    generic = grpc.method_handlers_generic_handler(service.full_name, handlers)

    def register(server: grpc.aio.Server) -> None:
        server.add_generic_rpc_handlers([generic])
        Multiplexer(dispatcher).add_to(server)

    server, address = await listen(register, host, token)
    stack.push_async_callback(server.stop, None)
    stack.enter_context(listen_in_process(dispatcher, address))
    return RunningService(address, broken, stack.pop_all().aclose)


class Dispatcher:
    """Calls a core's methods by their names in the .proto. Every failure is a CallFailed."""

    def __init__(self, core: object, broken: asyncio.Future[str]) -> None:
        self._core = core
        self._broken = broken

    async def call(self, method: str, request: Any) -> Any:
        with self._handler(method) as handle:
            return await handle(request)

    async def stream(self, method: str, request: Any) -> AsyncGenerator[Any, None]:
        with self._handler(method) as handle:
            async with contextlib.aclosing(handle(request)) as responses:
                async for response in responses:
                    yield response

    @contextlib.contextmanager
    def _handler(self, method: str) -> Iterator[Callable[[Any], Any]]:
        try:
            if self._broken.done():
                raise ConnectionError(self._broken.result())
            yield getattr(self._core, re.sub(r"\B([A-Z])", r"_\1", method).lower())
        except Exception as error:
            for kind, code in _STATUSES.items():
                if isinstance(error, kind):
                    raise CallFailed(code, str(error)) from None
            log.exception("%s failed", method)
            # Neither is INTERNAL or UNKNOWN, which gRPC itself gives for a broken connection.
            if type(error) is ArithmeticError:
                raise CallFailed(grpc.StatusCode.OUT_OF_RANGE, str(error)) from None
            raise CallFailed(grpc.StatusCode.DATA_LOSS, repr(error)) from None


def _grpc_handler(
    dispatcher: Dispatcher, method: MethodDescriptor
) -> "grpc.RpcMethodHandler[Any, Any]":
    async def handle(request: Any, context: Any) -> Any:
        try:
            if not method.server_streaming:
                return await dispatcher.call(method.name, request)
            # Written and not yielded: gRPC would leave a cancelled generator unclosed.
            async with contextlib.aclosing(dispatcher.stream(method.name, request)) as responses:
                async for response in responses:
                    await context.write(response)
        except CallFailed as error:
            await context.abort(error.code, error.details)
        except grpc.aio.BaseError:
            pass  # The caller is gone.

    arity = ("stream" if s else "unary" for s in (method.client_streaming, method.server_streaming))
    make = getattr(grpc, f"{'_'.join(arity)}_rpc_method_handler")
    request, response = map(GetMessageClass, (method.input_type, method.output_type))
    return make(handle, request.FromString, response.SerializeToString)  # type: ignore[no-any-return]
