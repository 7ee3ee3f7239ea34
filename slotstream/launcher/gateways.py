"""Gateways that run in workers, and several of them on the ports of one machine."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from model_runtime.tasks import spawn
from slotstream.gateway import ports
from slotstream.gateway.cluster.directory import GatewayRecord, ReplicaRecord, exchange
from slotstream.gateway.cluster.folder import FolderDirectory
from slotstream.launcher.executors import WorkerHandle, WorkerLost
from slotstream.launcher.executors.process import ChildProcesses
from slotstream.launcher.watch import (
    Supervised,
    first_of,
    probe_until_hung,
    report_failures,
    wait_started,
)
from slotstream.settings import Settings

if TYPE_CHECKING:
    from slotstream.gateway.server import RunningGateway

logger = logging.getLogger(__name__)


class GatewayWorker:
    """Hosts the gateway that `start_gateway` makes of its arguments."""

    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments
        self._starting: asyncio.Task[RunningGateway] | None = None

    async def start(self) -> tuple[str, str]:
        """Returns the gRPC and HTTP addresses. A second call gives the first one's result."""
        if self._starting is None:
            from slotstream.gateway.server import start_gateway

            self._starting = asyncio.create_task(start_gateway(*self._arguments))
        gateway = await self._running()
        return gateway.address, gateway.http_address

    async def ping(self) -> None:
        pass

    async def outlive(self) -> None:
        """Returns only if the gateway breaks, so the caller hears at once when this worker dies."""
        await asyncio.shield((await self._running()).broken)

    async def publish(self, records: Sequence[ReplicaRecord]) -> list[GatewayRecord] | None:
        return await exchange((await self._running()).directory, records)

    async def wait_ready(self) -> None:
        await (await self._running()).wait_ready()

    async def drain(self) -> None:
        gateway = await self._running()
        await gateway.drain()
        await gateway.stop()

    async def _running(self) -> "RunningGateway":
        assert self._starting is not None
        return await asyncio.shield(self._starting)


class SupervisedGateway(Supervised):
    """Watches one gateway's workers, one after the other. A subclass says where they run."""

    def __init__(self, name: str, settings: Settings, token: str) -> None:
        super().__init__(name)
        self.addresses: tuple[str, str] | None = None
        self._settings = settings
        self._token = token
        self._worker: WorkerHandle | None = None  # while it listens

    async def call(self, method: str, *arguments: Any, seconds: float | None = None) -> Any:
        """Calls the gateway, unless it is away or silent: then it is being replaced."""
        if self._worker is not None:
            with contextlib.suppress(WorkerLost, TimeoutError):
                async with asyncio.timeout(seconds):
                    return await self._worker.call(method, *arguments)
        return None

    async def drain(self) -> None:
        await self.call("drain", seconds=self._settings.drain_timeout + self._settings.hang_seconds)

    async def _run_worker(self, worker: WorkerHandle) -> None:
        """Runs one worker until it is lost."""
        try:
            self.addresses = await worker.call("start")
        except WorkerLost as lost:
            self.failure = str(lost)
            self._failed_starts += 1
            return
        self._worker, self.ready, self.failure, self._failed_starts = worker, True, None, 0
        ping = functools.partial(worker.call, "ping")
        try:
            hung = probe_until_hung(worker, ping, self._settings.hang_seconds)
            await first_of(worker.call("outlive"), hung)
        except WorkerLost as lost:
            logger.warning("Replacing a worker: %s", lost)
        finally:
            self._worker, self.ready, self.addresses = None, False, None
            self.restarts += 1


class _GatewayProcess(SupervisedGateway):
    async def run(self, children: ChildProcesses, directory: FolderDirectory) -> NoReturn:
        arguments = self._settings, self._token, self.name, "127.0.0.1", children.folder
        make = functools.partial(GatewayWorker, *arguments)
        while True:
            async with children.spawn(make, self.name, self.name, {}) as worker:
                await self._run_worker(worker)
            await directory.withdraw(self.name)
            await self._back_off()


class GatewayGroup:
    """Gateways in child processes, between which the kernel spreads the ports' connections.

    All are children, even beside the thread executor, whose models then keep their GIL.
    """

    def __init__(self, settings: Settings, token: str, children: ChildProcesses) -> None:
        self.address = ports.join_address(settings.host, settings.port)
        self.http_address = ports.join_address(settings.host, settings.http_port)
        self.directory = FolderDirectory(children.folder)
        self.broken: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        names = (f"gateway-{index}" for index in range(settings.gateways))
        self._gateways = [_GatewayProcess(name, settings, token) for name in names]
        self._warm = asyncio.Event()
        self._draining = asyncio.Event()
        self._tasks = [
            spawn(self._keep(gateway, children), gateway.name, self._break)
            for gateway in self._gateways
        ]

    async def wait_ready(self) -> None:
        await wait_started(lambda: self._gateways, lambda: True)
        await asyncio.gather(*(gateway.call("wait_ready") for gateway in self._gateways))
        self._warm.set()

    async def drain(self) -> None:
        self._draining.set()
        await asyncio.wait(self._tasks)

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        await self.directory.close()

    def _break(self, cause: str) -> None:
        if not self.broken.done():
            self.broken.set_result(cause)

    async def _keep(self, gateway: _GatewayProcess, children: ChildProcesses) -> None:
        """Keeps a gateway running until it has been drained, or is found away at the drain."""

        async def drain() -> None:
            await self._draining.wait()
            await gateway.drain()

        async def report() -> None:
            await self._warm.wait()  # Until then, a failure is the error of `serve`.
            await report_failures([gateway])

        await first_of(gateway.run(children, self.directory), drain(), report())
