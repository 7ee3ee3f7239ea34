"""The service that stays on a cluster: its supervisor, and how it is started and stopped.

Call its functions inside `joined_cluster`.
"""

import asyncio
import contextlib
import logging
import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util import get_placement_group, list_named_actors, remove_placement_group

from model_runtime.config import StartupError
from slotstream.gateway.cluster.directory import (
    GatewayRecord,
    ReplicaRecord,
    exchange,
    open_directory,
)
from slotstream.launcher import preflight
from slotstream.launcher.executors import WorkerLost
from slotstream.launcher.executors.ray.executor import (
    BUNDLE_PREFIX,
    ActorHandle,
    LoggingActor,
    RayExecutor,
    reserve,
    runtime_env,
)
from slotstream.launcher.executors.ray.gateways import NodeGateway
from slotstream.launcher.executors.ray.session import wait_for_nodes
from slotstream.launcher.plan import PlacementPlan
from slotstream.launcher.supervisor import Supervisor
from slotstream.launcher.watch import (
    Supervised,
    first_of,
    report_failures,
    wait_started,
)
from slotstream.logs import log_to_stderr
from slotstream.settings import Settings

logger = logging.getLogger(__name__)

_SUPERVISOR = "supervisor"
# The one node that a cluster cannot lose, and that is never scaled away.
_ON_THE_HEAD = {"node:__internal_head__": 0.001}
_ANSWER_SECONDS = 20
_NOT_RUNNING = "no detached Slotstream runs on this cluster"
_ADOPTION_SECONDS = 5


@dataclass(frozen=True)
class PartStatus:
    name: str
    state: str  # "ready", "starting", "waiting" (for a node) or "failing"; or its model's state
    host: str
    restarts: int
    detail: str


@dataclass(frozen=True)
class ServiceStatus:
    serving: bool
    parts: list[PartStatus]
    log_file: str  # holds the lines of every actor


class SupervisorActor(LoggingActor):
    """Supervises replicas and gateways. Ray restarts it, and it adopts the actors that live."""

    def __init__(self, settings: Settings, plan: PlacementPlan, token: str) -> None:
        log_to_stderr(settings.log_level, settings.log_format)  # Which Ray saves in a file.
        super().__init__()
        self._settings = settings
        self._supervisor = Supervisor(
            RayExecutor(plan, detached=True), token, settings.hang_seconds
        )
        self._redis = open_directory(settings.redis_url, token) if settings.redis_url else None
        self._gateways: list[NodeGateway] = []
        for index in range(settings.gateways):
            name = f"gateway-{index}"
            self._gateways.append(NodeGateway(name, settings, token, self._gateways))
        if settings.gateways > 1:  # Only to ask for nodes. A share of a CPU would cost a replica.
            reserve(
                "gateways", [{"memory": 1 << 20}] * settings.gateways, "STRICT_SPREAD", "detached"
            )
        # The first gateway is on the head with us, whose address clients know.
        self._gateways[0].node = ray.get_runtime_context().get_node_id()
        self._restarted = ray.get_runtime_context().was_current_actor_reconstructed
        self._warm = asyncio.Event()
        self._stopping = asyncio.Event()
        self._task = asyncio.ensure_future(self._run())

    async def wait_warm(self) -> tuple[str, str]:
        """Gives the first gateway's addresses, once it serves every model."""
        first = self._gateways[0]
        listening = wait_started(lambda: self._gateways, lambda: first.ready)
        await asyncio.gather(listening, self._supervisor.wait_warm())
        await asyncio.gather(*(gateway.call("wait_ready") for gateway in self._gateways))
        if first.addresses is None:
            raise StartupError("the gateway died as the service started")
        self._warm.set()
        return first.addresses

    async def status(self) -> ServiceStatus:
        parts = []
        for gateway in self._gateways:
            listening = "gRPC on {}, HTTP on {}".format(*gateway.addresses or ("", ""))
            parts.append(_status(gateway, listening if gateway.ready else ""))
        for model in self._supervisor.models:
            state = model.lifecycle.status().state
            for replica in model.replicas:
                part = _status(replica, replica.planned.config.source)
                parts.append(part if state == "loaded" else replace(part, state=state))
        serving = self._supervisor.serving and any(gateway.ready for gateway in self._gateways)
        return ServiceStatus(serving, parts, ray._private.worker.global_worker.get_err_file_path())

    async def stop(self) -> None:
        """Lets the running requests finish, and then ends every other actor."""
        await asyncio.gather(*(gateway.drain() for gateway in self._gateways))
        self._stopping.set()
        await self._task

    async def _run(self) -> None:
        try:
            await asyncio.gather(*(gateway.adopt() for gateway in self._gateways))
            living = {
                name.rpartition("/")[0] for name in await asyncio.to_thread(list_named_actors)
            }
            for model in self._supervisor.models:
                if any(replica.name in living for replica in model.replicas):
                    model.lifecycle.adopt()
            await first_of(
                self._stopping.wait(),
                self._supervisor.run(),
                *(gateway.run() for gateway in self._gateways),
                self._keep_published(),
                self._report_failures(),
            )
        except Exception:
            logger.exception("The supervisor failed, and Ray will restart it")
            os._exit(1)

    async def _report_failures(self) -> None:
        if not self._restarted:
            await self._warm.wait()  # Until then, a failure is the error of `serve`.
        await report_failures([*self._gateways, *self._supervisor.replicas])

    async def _keep_published(self) -> None:
        if self._restarted:
            # To publish a living replica as not ready would make gateways give up its windows.
            await asyncio.sleep(_ADOPTION_SECONDS)
        await self._supervisor.keep_published(self._publish)

    async def _publish(self, records: Sequence[ReplicaRecord]) -> list[GatewayRecord] | None:
        if self._redis is not None:
            return await exchange(self._redis, records)
        return list(await self._gateways[0].call("publish", records, seconds=2) or ())


def _status(part: Supervised, detail: str) -> PartStatus:
    states = {"ready": part.ready, "waiting": part.waiting, "failing": part.failure}
    state = next((state for state, holds in states.items() if holds), "starting")
    return PartStatus(part.name, state, part.host or "", part.restarts, part.failure or detail)


def start(settings: Settings) -> tuple[str, str]:
    """Gives the gRPC and HTTP addresses once warm. A start that fails leaves nothing behind."""
    if list_named_actors():
        raise StartupError("Slotstream already runs on this cluster; `slotstream stop` ends it")
    preflight.check_surroundings(settings)
    settings, plan = preflight.plan_for_cluster(settings, wait_for_nodes(settings))
    supervisor = ray.remote(SupervisorActor).options(
        name=_SUPERVISOR,
        lifetime="detached",
        max_restarts=-1,
        num_cpus=0,
        resources=_ON_THE_HEAD,
        runtime_env=runtime_env({}),
    )
    handle = supervisor.remote(settings, plan, secrets.token_urlsafe(32))
    try:
        return asyncio.run(_wait_warm(ActorHandle(handle, "the supervisor")))
    except BaseException:
        _remove_everything()
        raise


def status() -> ServiceStatus:
    supervisor = _find_supervisor()
    try:
        found: ServiceStatus = ray.get(supervisor.status.remote(), timeout=_ANSWER_SECONDS)
    except RayError as error:
        raise StartupError("the supervisor does not answer; it may be restarting") from error
    return found


def stop() -> None:
    """Drains the service if its supervisor answers, and in any case removes all of it."""
    if not list_named_actors():
        raise StartupError(_NOT_RUNNING)
    try:
        with contextlib.suppress(StartupError, RayError):
            status()
            ray.get(_find_supervisor().stop.remote())
    finally:
        _remove_everything()


async def _wait_warm(supervisor: ActorHandle) -> tuple[str, str]:
    relay = asyncio.create_task(supervisor.relay_log())
    try:
        addresses: tuple[str, str] = await supervisor.call("wait_warm")
        return addresses
    except WorkerLost as lost:
        raise StartupError(str(lost)) from lost
    finally:
        relay.cancel()


def _find_supervisor() -> Any:
    try:
        return ray.get_actor(_SUPERVISOR)
    except ValueError:
        raise StartupError(_NOT_RUNNING) from None


def _remove_everything() -> None:
    # The supervisor goes first, or it would replace the others.
    while names := sorted(list_named_actors(), key=lambda name: name != _SUPERVISOR):
        for name in names:
            with contextlib.suppress(ValueError):
                ray.kill(ray.get_actor(name))
    for group in ray.util.placement_group_table().values():
        if group["name"].startswith(BUNDLE_PREFIX):
            with contextlib.suppress(ValueError):  # It is gone, or of another namespace.
                remove_placement_group(get_placement_group(group["name"]))
