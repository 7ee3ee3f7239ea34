"""The service in the foreground: a supervisor in this process, its replicas and its gateways."""

import asyncio
import contextlib
import importlib
import secrets
from collections.abc import Iterator
from concurrent import futures
from functools import partial
from typing import TYPE_CHECKING

from model_runtime.config import StartupError
from slotstream.gateway import ports
from slotstream.gateway.cluster.directory import exchange
from slotstream.launcher import preflight
from slotstream.launcher.executors import Executor
from slotstream.launcher.executors.process import ChildProcesses, ProcessExecutor, child_processes
from slotstream.launcher.executors.ray.session import ray_executor
from slotstream.launcher.executors.thread import ThreadExecutor
from slotstream.launcher.gateways import GatewayGroup
from slotstream.launcher.supervisor import Supervisor
from slotstream.launcher.watch import first_of, report_failures
from slotstream.launcher.workers import use_process_environment
from slotstream.settings import Settings
from slotstream_protos.transport import IN_PROCESS

if TYPE_CHECKING:
    from slotstream.gateway.server import RunningGateway


@contextlib.contextmanager
def running_service(settings: Settings) -> Iterator["ForegroundService"]:
    """Gives the service once it is warm, or raises `StartupError`."""
    preflight.check_surroundings(settings)
    with contextlib.ExitStack() as stack:
        children = None
        if settings.gateways > 1:
            settings = stack.enter_context(ports.reserved(settings))
        if settings.gateways > 1 or settings.executor == "process":
            children = stack.enter_context(child_processes())
        settings, executor = _open_executor(settings, children, stack)
        thread = stack.enter_context(futures.ThreadPoolExecutor(1))
        service = ForegroundService(settings, executor, children, thread)
        try:
            service.wait_warm()
            yield service
        finally:
            service.abort()


def _open_executor(
    settings: Settings, children: ChildProcesses | None, stack: contextlib.ExitStack
) -> tuple[Settings, Executor]:
    """Returns the settled settings, and the executor that they name."""
    if settings.executor == "ray":
        return stack.enter_context(ray_executor(settings))
    settings, plan = preflight.plan_for_machine(settings)
    if settings.executor == "process":
        assert children is not None
        return settings, ProcessExecutor(plan, children)
    use_process_environment()
    # Several gateways are processes of their own, which cannot call a service directly.
    return settings, ThreadExecutor(plan, IN_PROCESS if settings.gateways == 1 else "127.0.0.1")


class ForegroundService:
    """Runs in a thread of its own. The addresses are set once it is warm."""

    address: str
    http_address: str

    def __init__(
        self,
        settings: Settings,
        executor: Executor,
        children: ChildProcesses | None,
        thread: futures.Executor,
    ) -> None:
        self._settings = settings
        self._children = children
        self._supervisor = Supervisor(executor, secrets.token_urlsafe(32), settings.hang_seconds)
        self._warm: futures.Future[None] = futures.Future()
        self._drain: futures.Future[None] = futures.Future()
        self._abort: futures.Future[None] = futures.Future()
        self._ended = thread.submit(asyncio.run, first_of(self._supervisor.run(), self._run()))

    def wait_warm(self) -> None:
        futures.wait([self._warm, self._ended], return_when=futures.FIRST_COMPLETED)
        if not self._warm.done():
            self._ended.result()

    def drain(self) -> None:
        """Refuses new requests, and ends the service when the running ones have finished."""
        _signal(self._drain)

    def abort(self) -> None:
        _signal(self._abort)

    def wait(self) -> None:
        self._ended.result()

    async def _start_gateway(self) -> "RunningGateway | GatewayGroup":
        if self._settings.gateways > 1:
            assert self._children is not None
            return GatewayGroup(self._settings, self._supervisor.token, self._children)
        # Meanwhile, the workers start.
        await asyncio.to_thread(importlib.import_module, "slotstream.gateway.server")
        from slotstream.gateway.server import start_gateway

        return await start_gateway(self._settings, self._supervisor.token)

    async def _run(self) -> None:
        gateway = await self._start_gateway()
        try:
            published = self._supervisor.keep_published(partial(exchange, gateway.directory))
            await first_of(
                self._serve(gateway), published, _signalled(self._abort), _broken(gateway)
            )
        finally:
            await gateway.stop()

    async def _serve(self, gateway: "RunningGateway | GatewayGroup") -> None:
        await self._supervisor.wait_warm()
        await gateway.wait_ready()
        self.address, self.http_address = gateway.address, gateway.http_address
        _signal(self._warm)
        await first_of(_signalled(self._drain), report_failures(self._supervisor.replicas))
        await gateway.drain()


async def _broken(gateway: "RunningGateway | GatewayGroup") -> None:
    raise StartupError(f"the gateway is broken: {await asyncio.shield(gateway.broken)}")


def _signal(flag: futures.Future[None]) -> None:
    with contextlib.suppress(futures.InvalidStateError):
        flag.set_result(None)


async def _signalled(flag: futures.Future[None]) -> None:
    await asyncio.wrap_future(flag)
