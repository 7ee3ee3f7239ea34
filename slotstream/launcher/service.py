"""The service in the foreground: a gateway and a supervisor in this process, and their replicas."""

import asyncio
import contextlib
import importlib
import logging
import os
import secrets
from collections.abc import Iterator
from concurrent import futures
from typing import TYPE_CHECKING

from model_runtime.config import PROCESS_ENVIRONMENT, StartupError
from slotstream.launcher import preflight
from slotstream.launcher.executors import Executor
from slotstream.launcher.executors.process import ProcessExecutor, child_processes
from slotstream.launcher.executors.ray.session import ray_executor
from slotstream.launcher.executors.thread import ThreadExecutor
from slotstream.launcher.supervisor import Supervisor, first_of, report_failures
from slotstream.launcher.workers import log_to_stderr
from slotstream.settings import Settings

if TYPE_CHECKING:
    from slotstream.gateway.server import RunningGateway


@contextlib.contextmanager
def running_service(settings: Settings) -> Iterator["ForegroundService"]:
    """Gives the service once it is warm, or raises `StartupError`."""
    if settings.gateways > 1:
        raise StartupError("several gateways need --detach")
    preflight.check_surroundings(settings)
    with _open_executor(settings) as (settings, executor), futures.ThreadPoolExecutor(1) as thread:
        service = ForegroundService(settings, executor, thread)
        try:
            service.wait_warm()
            yield service
        finally:
            service.abort()


@contextlib.contextmanager
def _open_executor(settings: Settings) -> Iterator[tuple[Settings, Executor]]:
    """Gives the settled settings, and the executor that they name."""
    if settings.executor == "ray":
        with ray_executor(settings) as opened:
            yield opened
        return
    settings, plan = preflight.plan_for_machine(settings)
    if settings.executor == "process":
        with child_processes() as children:
            yield settings, ProcessExecutor(plan, children)
    else:
        os.environ.pop("OMP_WAIT_POLICY", None)
        os.environ.update(PROCESS_ENVIRONMENT)  # before torch is imported
        yield settings, ThreadExecutor(plan, "127.0.0.1")


def local_service(settings: Settings) -> contextlib.AbstractContextManager["ForegroundService"]:
    """The service for one command, whose log is progress: no times, and no line for a request."""
    log_to_stderr(times=False)
    logging.getLogger("slotstream.gateway").setLevel(logging.WARNING)
    return running_service(settings)


class ForegroundService:
    """Runs in a thread of its own. The addresses are set once it is warm."""

    address: str
    http_address: str

    def __init__(self, settings: Settings, executor: Executor, thread: futures.Executor) -> None:
        self._settings = settings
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

    async def _run(self) -> None:
        # Meanwhile, the workers start.
        server = await asyncio.to_thread(importlib.import_module, "slotstream.gateway.server")
        gateway = await server.start_gateway(self._settings, self._supervisor.token)
        try:
            published = self._supervisor.keep_published(gateway.directory.publish)
            await first_of(
                self._serve(gateway), published, _signalled(self._abort), _broken(gateway)
            )
        finally:
            await gateway.stop()

    async def _serve(self, gateway: "RunningGateway") -> None:
        await self._supervisor.wait_warm()
        await gateway.wait_ready()
        self.address, self.http_address = gateway.address, gateway.http_address
        _signal(self._warm)
        await first_of(_signalled(self._drain), report_failures(self._supervisor.replicas))
        await gateway.drain()


async def _broken(gateway: "RunningGateway") -> None:
    raise StartupError(f"the gateway is broken: {await asyncio.shield(gateway.broken)}")


def _signal(flag: futures.Future[None]) -> None:
    with contextlib.suppress(futures.InvalidStateError):
        flag.set_result(None)


async def _signalled(flag: futures.Future[None]) -> None:
    await asyncio.wrap_future(flag)
