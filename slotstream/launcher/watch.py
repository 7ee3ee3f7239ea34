"""One life of one actor, as its supervisor sees it."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn, TypeVar

import grpc
import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

# An actor is hung after this many probes in a row. Counting them, rather than time, keeps a
# supervisor that was itself suspended from blaming its actors.
_PROBES = 4
_NAME_SECONDS = 30


class ActorLost(Exception):
    """The actor has to be replaced. The message is a whole line that says why."""


class Actor:
    def __init__(self, handle: Any, title: str) -> None:
        self.handle = handle
        self.title = title

    async def call(self, method: str, *arguments: Any) -> Any:
        try:
            return await getattr(self.handle, method).remote(*arguments)
        except RayTaskError as error:
            logger.error("%s", error.traceback_str)
            raise ActorLost(f"{self.title} failed: {error.cause!r}") from error
        except RayActorError as error:
            raise ActorLost(f"{self.title} died (killed, crashed or out of memory)") from error
        except RayError as error:
            raise ActorLost(f"{self.title} was lost: {str(error).splitlines()[0]}") from error

    async def probe_until_hung(
        self, probe: Callable[[], Awaitable[object]], hang_seconds: float
    ) -> NoReturn:
        period = hang_seconds / _PROBES
        missed = 0
        while missed < _PROBES:
            try:
                await asyncio.wait_for(probe(), period)
                missed = 0
            except TimeoutError:
                missed += 1
                continue
            except grpc.RpcError:
                missed += 1
            await asyncio.sleep(period)
        raise ActorLost(f"{self.title} has not answered for {hang_seconds:g} s")

    async def relay_log(self) -> None:
        with contextlib.suppress(RayError):
            while True:
                for line in await self.handle.read_log.remote():
                    logger.log(line.level, "%s", line.text)


@contextlib.asynccontextmanager
async def running_actor(
    kind: type, name: str, title: str, options: dict[str, Any], *arguments: Any
) -> AsyncIterator[Actor]:
    """Starts the actor called `name`, or adopts it if it lives. Kills it at the end."""
    spawning = _thread_of(name).submit(_spawn, kind, name, options, arguments)
    try:
        actor = Actor(await asyncio.shield(asyncio.wrap_future(spawning)), title)
        relay = asyncio.create_task(actor.relay_log())
        try:
            yield actor
        finally:
            relay.cancel()
    finally:
        killing = _thread_of(name).submit(lambda: ray.kill(spawning.result()))
        await asyncio.shield(asyncio.wrap_future(killing))


@functools.cache
def _thread_of(name: str) -> ThreadPoolExecutor:
    """A name's starts and kills run to their end, and in turn, even if their life is cancelled."""
    return ThreadPoolExecutor(1, name)


def _spawn(kind: type, name: str, options: dict[str, Any], arguments: tuple[Any, ...]) -> Any:
    actor_class: Any = ray.remote(kind).options(name=name, get_if_exists=True, **options)
    deadline = time.monotonic() + _NAME_SECONDS
    while time.monotonic() < deadline:
        # While an actor dies, Ray can neither find it nor give its name to another.
        with contextlib.suppress(ValueError):
            return actor_class.remote(*arguments)
        time.sleep(0.05)
    return actor_class.remote(*arguments)


async def first_of(*coroutines: Coroutine[Any, Any, Result]) -> Result:
    """Ends as the first of them does, once the others have been cancelled."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return min(done, key=tasks.index).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def pause_after(failures: int) -> float:
    """Seconds to wait before the next start, after `failures` starts in a row have failed."""
    return min(2.0 ** min(failures, 6) - 1, 30.0)
