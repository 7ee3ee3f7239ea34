"""Runs workers as Ray actors, in the placement groups of a plan."""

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
from ray.util import get_placement_group, placement_group, placement_group_table
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from model_runtime.config import PROCESS_ENVIRONMENT, ReplicaConfig
from slotstream.launcher.plan import PlacementPlan, PlannedReplica, share_out

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

# An actor is hung after this many probes in a row. Counting them, rather than time, keeps a
# supervisor that was itself suspended from blaming its actors.
_PROBES = 4
_NAME_SECONDS = 30


class WorkerLost(Exception):
    """The actor has to be replaced. The message is a whole line that says why."""


class ActorHandle:
    def __init__(self, handle: Any, title: str) -> None:
        self.handle = handle
        self.title = title

    async def call(self, method: str, *arguments: Any) -> Any:
        try:
            return await getattr(self.handle, method).remote(*arguments)
        except RayTaskError as error:
            logger.error("%s", error.traceback_str)
            raise WorkerLost(f"{self.title} failed: {error.cause!r}") from error
        except RayActorError as error:
            raise WorkerLost(f"{self.title} died (killed, crashed or out of memory)") from error
        except RayError as error:
            raise WorkerLost(f"{self.title} was lost: {str(error).splitlines()[0]}") from error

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
        raise WorkerLost(f"{self.title} has not answered for {hang_seconds:g} s")

    async def relay_log(self) -> None:
        with contextlib.suppress(RayError):
            while True:
                for line in await self.handle.read_log.remote():
                    logger.log(line.level, "%s", line.text)


@contextlib.asynccontextmanager
async def running_actor(
    kind: type, name: str, title: str, options: dict[str, Any], *arguments: Any
) -> AsyncIterator[ActorHandle]:
    """Starts the actor called `name`, or adopts it if it lives. Kills it at the end."""
    spawning = _thread_of(name).submit(_spawn, kind, name, options, arguments)
    try:
        actor = ActorHandle(await asyncio.shield(asyncio.wrap_future(spawning)), title)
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


BUNDLE_PREFIX = "slotstream-bundle-"
# Ray would run an actor at niceness 15, where any other busy program starves it.
NORMAL_PRIORITY = {"RAY_worker_niceness": "0"}
# Any fraction pins an actor to its bundle's GPU. Memory is divided by `memory_share`.
_GPU_FRACTION = 0.001
# How long Ray gets to place the bundles that fit, before the others count as waiting.
_SETTLE_SECONDS = 3.0


class Placement:
    """Each bundle is a placement group of its own, so that one that waits holds up no other."""

    def __init__(self, plan: PlacementPlan, *, detached: bool) -> None:
        self._plan = plan
        self._lifetime = "detached" if detached else None
        self._groups = [self._reserve(bundle) for bundle in range(plan.bundles)]
        deadline = time.monotonic() + _SETTLE_SECONDS
        while None in self._nodes() and time.monotonic() < deadline:
            time.sleep(0.02)

    def actor_options(self, replica: PlannedReplica, config: ReplicaConfig) -> dict[str, Any]:
        group = self._groups[replica.bundle]
        # Ray would leave an actor one thread.
        threads = {"OMP_NUM_THREADS": str(config.threads)}
        return {
            "runtime_env": {"env_vars": PROCESS_ENVIRONMENT | NORMAL_PRIORITY | threads},
            "num_cpus": 0,
            "num_gpus": _GPU_FRACTION if "GPU" in self._plan.resources else 0,
            "scheduling_strategy": PlacementGroupSchedulingStrategy(group, 0),
            "lifetime": self._lifetime,
        }

    async def locate(self, replica: PlannedReplica) -> tuple[str, ReplicaConfig] | None:
        """The replica's host and its share of that node, or None while its bundle waits."""
        nodes = await asyncio.to_thread(self._nodes)
        here = nodes[replica.bundle]
        for node in await asyncio.to_thread(ray.nodes):
            if node["NodeID"] == here and node["Alive"]:
                on_node = [other for other in self._plan.replicas if nodes[other.bundle] == here]
                cores = int(node["Resources"].get("CPU", 1))
                return node["NodeManagerAddress"], share_out(replica, on_node, cores)
        return None

    def _reserve(self, bundle: int) -> Any:
        name = f"{BUNDLE_PREFIX}{bundle}"
        try:
            return get_placement_group(name)  # A restarted supervisor finds it in place.
        except ValueError:
            return placement_group(
                [self._plan.resources], strategy="SPREAD", name=name, lifetime=self._lifetime
            )

    def _nodes(self) -> list[str | None]:
        tables = [placement_group_table(group) for group in self._groups]
        return [
            table["bundles_to_node_id"][0] if table["state"] == "CREATED" else None
            for table in tables
        ]
