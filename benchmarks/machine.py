"""Gives the machine to one measurement at a time.

All sections run at once and wait here for their turns. Those that want the server that is
already warm go first, so each server starts once, and none is alive while a peer is measured.
Otherwise the section that began first goes first.
"""

import asyncio
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.server import Server, Setup


@dataclass(frozen=True)
class _Waiter:
    section: str
    setup: Setup | None
    granted: asyncio.Event


class Machine:
    def __init__(self, logs: Path) -> None:
        # How long each section has held the machine, by the name of its task.
        self.seconds: dict[str, int] = {}
        self.logs = logs
        self._server: Server | None = None
        self._waiting: list[_Waiter] = []
        self._taken = False

    @asynccontextmanager
    async def serving(self, setup: Setup) -> AsyncIterator[Server]:
        async with self._turn(setup, str(setup)):
            if self._server is None:
                name = str(setup).replace("/", "--").replace(" ", "_")
                self._server = Server(setup, self.logs / f"{name}.log")
                await self._server.start()
                await self._server.wait_until_compiled()
            yield self._server

    @asynccontextmanager
    async def idle(self, purpose: str) -> AsyncIterator[None]:
        """A turn with no server running."""
        async with self._turn(None, purpose):
            yield

    async def stop_server(self) -> None:
        server, self._server = self._server, None
        if server is not None:
            await server.stop()

    @asynccontextmanager
    async def _turn(self, setup: Setup | None, purpose: str) -> AsyncIterator[None]:
        task = asyncio.current_task()
        assert task is not None
        waiter = _Waiter(task.get_name(), setup, asyncio.Event())
        self.seconds.setdefault(waiter.section, 0)
        self._waiting.append(waiter)
        asyncio.get_running_loop().call_soon(self._grant)
        await waiter.granted.wait()
        print(f"{time.strftime('%X')} {waiter.section}: {purpose}", file=sys.stderr)
        began = time.monotonic()
        try:
            if not self._is_warm(setup):
                await self.stop_server()
            yield
        finally:
            self.seconds[waiter.section] += round(time.monotonic() - began)
            self._taken = False
            # Not at once: the section that leaves first scores its texts, with no clock running.
            asyncio.get_running_loop().call_soon(self._grant)

    def _grant(self) -> None:
        if self._waiting and not self._taken:
            self._waiting.sort(key=lambda each: list(self.seconds).index(each.section))
            waiter = max(self._waiting, key=lambda each: self._is_warm(each.setup))
            self._waiting.remove(waiter)
            self._taken = True
            waiter.granted.set()

    def _is_warm(self, setup: Setup | None) -> bool:
        return self._server is not None and self._server.running and self._server.setup == setup
