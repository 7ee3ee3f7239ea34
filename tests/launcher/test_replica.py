"""A replica's supervision, against an executor that misbehaves on cue."""

import asyncio
import contextlib
from types import SimpleNamespace

from slotstream.launcher.executors import WorkerLost
from slotstream.launcher.replica import ReplicaContext, SupervisedReplica
from slotstream.launcher.workers import CacheDaemonWorker, DecoderWorker


class DeafExecutor:
    """Loses the decoder, and then the daemon, whose loss the decoder's clean-up does not hear."""

    def __init__(self):
        self.daemons = asyncio.Queue()
        self._cleaning_up = asyncio.Event()

    async def locate(self, planned):
        return SimpleNamespace(host="127.0.0.1", config=None)

    @contextlib.asynccontextmanager
    async def spawn(self, role, name, title, place):
        async def call(*_):
            if role is not DecoderWorker:
                await self._cleaning_up.wait()
            raise WorkerLost(title)

        if role is CacheDaemonWorker:
            self.daemons.put_nowait(name)
        yield SimpleNamespace(call=call, title=title)
        if role is DecoderWorker and not self._cleaning_up.is_set():
            self._cleaning_up.set()
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.Future()


async def test_a_lost_daemon_is_replaced_though_a_writer_swallows_its_cancellation():
    executor = DeafExecutor()
    context = ReplicaContext(
        executor=executor, token="token", hang_seconds=20, changed=asyncio.Event(), budget=None
    )
    running = asyncio.create_task(SupervisedReplica(SimpleNamespace(name="tiny/0"), context).run())
    try:
        async with asyncio.timeout(30):
            assert await executor.daemons.get() == await executor.daemons.get()
    finally:
        running.cancel()
        await asyncio.wait([running])
