"""The service in the foreground: a gateway and a supervisor in this process, and their replicas."""

import asyncio
import contextlib
import importlib
import logging
import secrets
from collections.abc import Iterator
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from model_runtime.config import StartupError
from slotstream.launcher import preflight
from slotstream.launcher.executors.ray.session import cluster_gpus, joined_cluster, private_ray
from slotstream.launcher.plan import PlacementPlan
from slotstream.launcher.workers import log_to_stderr
from slotstream.settings import Settings

if TYPE_CHECKING:
    from slotstream.gateway.server import RunningGateway
    from slotstream.launcher.supervisor import Supervisor


class ForegroundService:
    """Runs in a thread of its own. The addresses are set once it is warm."""

    address: str
    http_address: str

    def __init__(self, settings: Settings, plan: PlacementPlan, thread: futures.Executor) -> None:
        self._settings = settings
        self._plan = plan
        self._token = secrets.token_urlsafe(32)
        self._warm: futures.Future[None] = futures.Future()
        self._drain: futures.Future[None] = futures.Future()
        self._abort: futures.Future[None] = futures.Future()
        self._ended = thread.submit(asyncio.run, self._run())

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
        from slotstream.launcher.executors.ray.executor import first_of
        from slotstream.launcher.supervisor import Supervisor

        replicas = Supervisor(self._plan, self._token, self._settings.hang_seconds, detached=False)
        await first_of(replicas.run(), self._run_gateway(replicas))

    async def _run_gateway(self, replicas: "Supervisor") -> None:
        from slotstream.launcher.executors.ray.executor import first_of

        # Meanwhile, the actors start.
        server = await asyncio.to_thread(importlib.import_module, "slotstream.gateway.server")
        gateway = await server.start_gateway(self._settings, self._token)
        try:
            await first_of(
                self._serve(gateway, replicas),
                replicas.keep_published(gateway.directory.publish),
                _signalled(self._abort),
            )
        finally:
            await gateway.stop()

    async def _serve(self, gateway: "RunningGateway", replicas: "Supervisor") -> None:
        from slotstream.launcher.executors.ray.executor import first_of
        from slotstream.launcher.supervisor import report_failures

        await replicas.wait_warm()
        await gateway.wait_ready()
        self.address, self.http_address = gateway.address, gateway.http_address
        _signal(self._warm)
        await first_of(_signalled(self._drain), report_failures(replicas.all))
        await gateway.drain()


def _signal(flag: futures.Future[None]) -> None:
    with contextlib.suppress(futures.InvalidStateError):
        flag.set_result(None)


async def _signalled(flag: futures.Future[None]) -> None:
    await asyncio.wrap_future(flag)


@contextlib.contextmanager
def running_service(settings: Settings) -> Iterator["ForegroundService"]:
    """Gives the service once it is warm, or raises `StartupError`."""
    if settings.gateways > 1:
        raise StartupError("several gateways need --detach")
    preflight.check_surroundings(settings)
    with contextlib.ExitStack() as stack:
        if settings.ray_address is None:
            gpus = preflight.local_gpus(settings.device)
            settings = preflight.settle(settings, gpus)
            plan = preflight.make_plan(settings, gpus)
            preflight.fetch_models(settings, weights=True)
            stack.enter_context(private_ray(gpus))
        else:
            stack.enter_context(joined_cluster(settings.ray_address))
            settings, plan = preflight.plan_for_cluster(settings, *cluster_gpus())
        service = ForegroundService(settings, plan, stack.enter_context(ThreadPoolExecutor(1)))
        stack.callback(service.abort)
        service.wait_warm()
        yield service


@contextlib.contextmanager
def local_service(settings: Settings) -> Iterator["ForegroundService"]:
    """The service for one command, whose log is progress: no times, and no line for a request."""
    log_to_stderr(times=False)
    logging.getLogger("slotstream.gateway").setLevel(logging.WARNING)
    with running_service(settings) as service:
        yield service
