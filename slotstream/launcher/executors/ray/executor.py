"""Runs workers as Ray actors, in the placement groups of a plan."""

import asyncio
import collections
import contextlib
import functools
import logging
import os
import threading
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.util import get_placement_group, placement_group, placement_group_table
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from model_runtime.config import PROCESS_ENVIRONMENT, StartupError
from slotstream.launcher.executors import Spawned, WorkerLost
from slotstream.launcher.executors.ray.session import free_resources
from slotstream.launcher.plan import Place, PlacementPlan, PlannedReplica, choose_nodes, place_on
from slotstream.launcher.workers import Role
from slotstream.logs import Line, log_to, worker_environment

logger = logging.getLogger(__name__)

BUNDLE_PREFIX = "slotstream-bundle-"
# Any fraction pins an actor to its bundle's GPU.
_GPU_FRACTION = 0.001
# How long Ray gets to place the bundles that fit, before the others count as waiting.
_SETTLE_SECONDS = 3.0
_NAME_SECONDS = 30
_MAX_UNREAD_LINES = 10_000


class RayExecutor:
    """Reserves each bundle as a placement group, so that one that waits holds up no other."""

    def __init__(self, plan: PlacementPlan, *, detached: bool) -> None:
        self.plan = plan
        self._lifetime = "detached" if detached else None
        [(resource, amount)] = plan.resources.items()
        room = {
            node: int(free.get(resource, 0) / amount) for node, free in free_resources().items()
        }
        self._groups = [
            # Left to itself, Ray puts every lone bundle on the node with the most room.
            reserve(str(bundle), [plan.resources], "STRICT_PACK", self._lifetime, node)
            for bundle, node in enumerate(choose_nodes(plan, room))
        ]
        deadline = time.monotonic() + _SETTLE_SECONDS
        while None in self._nodes() and time.monotonic() < deadline:
            time.sleep(0.02)

    def spawn(self, kind: Role, name: str, title: str, place: Place) -> Spawned:
        # Ray would leave an actor one thread.
        threads = {"OMP_NUM_THREADS": str(place.config.threads)}
        options = {
            "runtime_env": runtime_env(PROCESS_ENVIRONMENT | threads),
            "num_cpus": 0,
            "num_gpus": _GPU_FRACTION if "GPU" in self.plan.resources else 0,
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self._groups[place.bundle], 0),
            "lifetime": self._lifetime,
        }
        return running_actor(kind, name, title, options)

    async def locate(self, replica: PlannedReplica) -> Place | None:
        nodes = await asyncio.to_thread(self._nodes)
        here = nodes[replica.bundle]
        for node in await asyncio.to_thread(ray.nodes):
            if node["NodeID"] == here and node["Alive"]:
                on_node = [other for other in self.plan.replicas if nodes[other.bundle] == here]
                cores = int(node["Resources"].get("CPU", 1))
                return place_on(replica, on_node, node["NodeID"], node["NodeManagerAddress"], cores)
        return None

    def _nodes(self) -> list[str | None]:
        tables = [placement_group_table(group) for group in self._groups]
        return [
            table["bundles_to_node_id"][0] if table["state"] == "CREATED" else None
            for table in tables
        ]


def runtime_env(variables: dict[str, str]) -> dict[str, Any]:
    # Ray would run an actor at niceness 15, where any other busy program starves it.
    return {"env_vars": {"RAY_worker_niceness": "0", **worker_environment(), **variables}}


def reserve(
    name: str,
    bundles: list[dict[str, float]],
    strategy: str,
    lifetime: str | None,
    preferred_node: str | None = None,
) -> Any:
    """Returns the named placement group. One that does not fit makes the autoscaler add nodes."""
    try:
        return get_placement_group(BUNDLE_PREFIX + name)  # A restarted supervisor finds it there.
    except ValueError:
        return placement_group(bundles, strategy, BUNDLE_PREFIX + name, lifetime, preferred_node)


class _LogBuffer(logging.Handler):
    """Keeps this process's lines and their levels, apart from all that Ray itself prints."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: collections.deque[Line] = collections.deque(maxlen=_MAX_UNREAD_LINES)
        self._written = threading.Event()
        log_to(self)

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(Line.of(record))
        self._written.set()

    async def read(self) -> list[Line]:
        """Returns the unread lines, or after a while none: the reader may have died."""
        await asyncio.to_thread(self._written.wait, 30.0)
        self._written.clear()
        return [self._lines.popleft() for _ in range(len(self._lines))]


class LoggingActor:
    """The base of every actor. It comes before a worker's class, and passes its arguments on."""

    def __init__(self, *arguments: Any) -> None:
        self._log = _LogBuffer()
        # It would overrule the replica's own settings, which Ray can add but not take away.
        os.environ.pop("OMP_WAIT_POLICY", None)
        super().__init__(*arguments)

    async def read_log(self) -> list[Line]:
        return await self._log.read()

    async def node(self) -> str:
        return str(ray.get_runtime_context().get_node_id())


class ActorHandle:
    def __init__(self, handle: Any, title: str) -> None:
        self.handle = handle
        self.title = title

    async def call(self, method: str, *arguments: Any) -> Any:
        try:
            return await getattr(self.handle, method).remote(*arguments)
        except RayTaskError as error:
            if isinstance(error.cause, StartupError):
                raise WorkerLost(str(error.cause)) from error
            logger.error("%s", error.traceback_str)
            raise WorkerLost(f"{self.title} failed: {error.cause!r}") from error
        except RayActorError as error:
            raise WorkerLost(f"{self.title} died (killed, crashed or out of memory)") from error
        except RayError as error:
            raise WorkerLost(f"{self.title} was lost: {str(error).splitlines()[0]}") from error

    async def relay_log(self) -> None:
        with contextlib.suppress(RayError):
            while True:
                for line in await self.handle.read_log.remote():
                    line.log(logger)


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
    """Runs a name's starts and kills in turn, and to their end even if the caller is cancelled."""
    return ThreadPoolExecutor(1, name)


def _spawn(kind: type, name: str, options: dict[str, Any], arguments: tuple[Any, ...]) -> Any:
    logging_kind = type(kind.__name__, (LoggingActor, kind), {})
    actor_class: Any = ray.remote(logging_kind).options(name=name, get_if_exists=True, **options)
    deadline = time.monotonic() + _NAME_SECONDS
    while time.monotonic() < deadline:
        # While an actor dies, Ray can neither find it nor give its name to another.
        with contextlib.suppress(ValueError):
            return actor_class.remote(*arguments)
        time.sleep(0.05)
    return actor_class.remote(*arguments)
