"""Starts the service for as long as a `with` block lasts."""

import contextlib
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from model_runtime.config import StartupError
from slotstream.launcher import preflight
from slotstream.launcher.logs import log_to_stderr
from slotstream.launcher.ray_session import cluster_gpus, joined_cluster, private_ray
from slotstream.settings import Settings

if TYPE_CHECKING:
    from slotstream.launcher.service import Service


@contextlib.contextmanager
def running_service(settings: Settings) -> Iterator["Service"]:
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
        from slotstream.launcher.service import Service  # Imports Ray, so not any earlier.

        service = Service(settings, plan, stack.enter_context(ThreadPoolExecutor(1)))
        stack.callback(service.abort)
        service.wait_warm()
        yield service


@contextlib.contextmanager
def local_service(settings: Settings) -> Iterator["Service"]:
    """The service for one command, whose log is progress: no times, and no line for a request."""
    log_to_stderr(times=False)
    logging.getLogger("slotstream.gateway").setLevel(logging.WARNING)
    with running_service(settings) as service:
        yield service
