"""Starts, inspects and stops the service that stays on a cluster. Call inside `joined_cluster`."""

import asyncio
import contextlib
import secrets
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util import get_placement_group, list_named_actors, remove_placement_group

from model_runtime.config import StartupError
from slotstream.launcher import preflight
from slotstream.launcher.actors import Failed
from slotstream.launcher.placement import BUNDLE_PREFIX, NORMAL_PRIORITY
from slotstream.launcher.ray_session import cluster_gpus
from slotstream.launcher.supervisor import Status, Supervisor
from slotstream.launcher.watch import Actor, ActorLost
from slotstream.settings import Settings

_SUPERVISOR = "supervisor"
# The one node that a cluster cannot lose, and that is never scaled away.
_ON_THE_HEAD = {"node:__internal_head__": 0.001}
_ANSWER_SECONDS = 20
_NOT_RUNNING = "no detached Slotstream runs on this cluster"


def start(settings: Settings) -> tuple[str, str]:
    """Gives the gRPC and HTTP addresses once warm. A start that fails leaves nothing behind."""
    if list_named_actors():
        raise StartupError("Slotstream already runs on this cluster; `slotstream stop` ends it")
    preflight.check_surroundings(settings)
    settings, plan = preflight.plan_for_cluster(settings, *cluster_gpus())
    supervisor = ray.remote(Supervisor).options(
        name=_SUPERVISOR,
        lifetime="detached",
        max_restarts=-1,
        num_cpus=0,
        resources=_ON_THE_HEAD,
        runtime_env={"env_vars": NORMAL_PRIORITY},
    )
    handle = supervisor.remote(settings, plan, secrets.token_urlsafe(32))
    try:
        return asyncio.run(_wait_warm(Actor(handle, "the supervisor")))
    except BaseException:
        _remove_everything()
        raise


def status() -> Status:
    supervisor = _find_supervisor()
    try:
        found: Status = ray.get(supervisor.status.remote(), timeout=_ANSWER_SECONDS)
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


async def _wait_warm(supervisor: Actor) -> tuple[str, str]:
    relay = asyncio.create_task(supervisor.relay_log())
    try:
        result: tuple[str, str] | Failed = await supervisor.call("wait_warm")
    except ActorLost as lost:
        raise StartupError(str(lost)) from lost
    finally:
        relay.cancel()
    if isinstance(result, Failed):
        raise StartupError(result.cause)
    return result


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
