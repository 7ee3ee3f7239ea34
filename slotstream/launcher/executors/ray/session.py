"""Connects this process to Ray: a private one on loopback, or an existing cluster.

Ray reads its environment when it is imported, so nothing may import it before these functions do.
"""

import contextlib
import logging
import os
import secrets
import socket
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from model_runtime.config import StartupError
from model_runtime.machine import usable_cores
from slotstream.launcher import preflight
from slotstream.launcher.executors import Executor, janitor
from slotstream.settings import Settings

logger = logging.getLogger(__name__)

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_PRIVATE_ENVIRONMENT = {
    # Despite its name, this keeps Ray on loopback on every system.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_DISABLE_DOCKER_CPU_WARNING": "1",
    "RAY_DASHBOARD_AGENT_CHECK_PARENT_INTERVAL_S": "3",
    # Ray's process titles would overwrite the environment, in which the janitor finds its mark.
    "SPT_NOENV": "1",
}
_PRIVATE_CONFIG = {
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    "worker_maximum_startup_concurrency": 16,
    "enable_metrics_collection": False,
    # Ray would kill an actor whenever other programs fill the machine's memory.
    "memory_monitor_refresh_ms": 0,
    # Timers that serve dashboards, other nodes and large objects would keep an idle server awake.
    "task_events_report_interval_ms": 0,
    "event_stats": False,
    "debug_dump_period_milliseconds": 0,
    "raylet_report_resources_period_milliseconds": 1000,
    "gcs_pull_resource_loads_period_milliseconds": 60_000,
    "report_worker_backlog_interval_ms": 60_000,
    "raylet_check_gc_period_milliseconds": 60_000,
    "local_fs_monitor_interval_ms": 60_000,
    "kill_idle_workers_interval_ms": 5000,
    "io_context_event_loop_lag_collection_interval_ms": -1,
    "io_context_monitor_probe_interval_ms": 60_000,
    "get_check_signal_interval_milliseconds": 1000,
    "core_worker_internal_heartbeat_ms": 10_000,
    "ray_events_report_interval_ms": 60_000,
}
# Every process of a private Ray inherits this variable, by which the janitor finds it.
_MARK = "RAY_TMPDIR"
# A Unix socket's path has at most 107 bytes, of which our folder and Ray take 84.
_MAX_TEMP_PATH_BYTES = 23


def confine_to_loopback() -> None:
    """Makes any Ray that this process starts listen on loopback and contact no other host."""
    os.environ.update(_ENVIRONMENT | _PRIVATE_ENVIRONMENT)
    # Ray reads the token once for each process.
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    from ray._private import services

    # Even when it is switched off, the dashboard's process probes cloud metadata addresses.
    services.start_api_server = lambda *_, **__: (None, None)


@contextlib.contextmanager
def private_ray(gpus: int = 0) -> Iterator[None]:
    """Starts a Ray on loopback. It dies with the calling thread, so use one that lasts."""
    confine_to_loopback()
    import ray

    short = len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMP_PATH_BYTES
    with janitor.guarded_folder(_MARK, None if short else "/tmp") as folder:
        try:
            with _marking_children(folder):
                _start(folder, gpus)
            yield
        finally:
            ray.shutdown()


@contextlib.contextmanager
def joined_cluster(address: str, namespace: str | None = None) -> Iterator[None]:
    os.environ.update(_ENVIRONMENT)
    import ray

    try:
        if address != "auto":
            # Ray would try for minutes.
            host, _, port = address.rpartition(":")
            if not host or not port.isdecimal() or "/" in host:
                raise ValueError("give HOST:PORT or auto")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        _init(address=address, namespace=namespace)
    except Exception as error:  # Such as RuntimeError, for a cluster with another version of Ray.
        cause = _one_line(error)
        raise StartupError(f"cannot join the Ray cluster at {address}: {cause}") from error
    try:
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def ray_executor(settings: Settings) -> Iterator[tuple[Settings, Executor]]:
    """Gives the settled settings and an executor, on the cluster that they name or a new Ray."""
    with contextlib.ExitStack() as stack:
        if settings.ray_address is None:
            settings, plan = preflight.plan_for_machine(settings)
            stack.enter_context(private_ray(preflight.local_gpus(settings.device)))
        else:
            stack.enter_context(joined_cluster(settings.ray_address))
            settings, plan = preflight.plan_for_cluster(settings, wait_for_nodes(settings))
        from slotstream.launcher.executors.ray.executor import RayExecutor

        yield settings, RayExecutor(plan, detached=False)


def wait_for_nodes(settings: Settings) -> preflight.ClusterSize:
    """Returns the joined cluster's size, once `min_nodes` are there or the wait is over."""
    import ray

    deadline, told = time.monotonic() + settings.node_timeout, 0
    while (joined := sum(node["Alive"] for node in ray.nodes())) < settings.min_nodes:
        if time.monotonic() > deadline:
            logger.warning("Only %d of %d nodes have joined; going on", joined, settings.min_nodes)
            break
        if joined != told:
            logger.info("Waiting for nodes: %d of %d have joined", joined, settings.min_nodes)
        told = joined
        time.sleep(1)
    free = free_resources().values()
    return preflight.ClusterSize(
        nodes=sum(node.get("CPU", 0) >= (settings.threads or 1) for node in free),
        gpus=int(ray.cluster_resources().get("GPU", 0)),
        free_gpus=sum(int(node.get("GPU", 0)) for node in free),
    )


def free_resources() -> dict[str, dict[str, float]]:
    """Returns what is not reserved on each node, by the node's id."""
    from ray._private.state import available_resources_per_node

    return dict(available_resources_per_node())


def _start(folder: str, gpus: int) -> None:
    from ray._private.node import Node
    from ray._private.utils import get_num_cpus

    # Nothing is autoscaled and Ray's logs are not shown, so these would only cost memory and time.
    for starter in ("start_monitor", "start_log_monitor"):
        setattr(Node, starter, lambda _: None)
    try:
        _init(
            address="local",
            num_cpus=max(1, min(int(get_num_cpus()), usable_cores())),
            num_gpus=gpus,
            include_dashboard=False,
            object_store_memory=80 << 20,
            _temp_dir=folder,
            _system_config=dict(_PRIVATE_CONFIG),
        )
    except Exception as error:  # Ray raises nothing narrower.
        raise StartupError(f"Ray did not start: {_one_line(error)}") from error


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())


def _init(**options: Any) -> None:
    import ray

    # Ray would report each dead actor on standard output, which is for results.
    ray._private.worker._worker_logs_enabled = False
    ray.init(log_to_driver=False, logging_level=logging.ERROR, **options)


@contextlib.contextmanager
def _marking_children(folder: str) -> Iterator[None]:
    before = os.environ.get(_MARK)
    os.environ[_MARK] = folder
    try:
        yield
    finally:
        del os.environ[_MARK]
        if before is not None:
            os.environ[_MARK] = before
