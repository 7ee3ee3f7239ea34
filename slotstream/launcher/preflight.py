"""Resolves the settings and checks the machine before any worker starts, without torch."""

import asyncio
import contextlib
import ctypes
import functools
import importlib.util
import logging
import os
import secrets
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from model_runtime.checkpoint import open_checkpoint
from model_runtime.config import CudaProbe, StartupError
from slotstream.gateway import ports
from slotstream.gateway.cluster.directory import open_directory
from slotstream.launcher.plan import PlacementPlan, spread
from slotstream.settings import ModelEntry, Settings

logger = logging.getLogger(__name__)

DEFAULT_MODELS = {
    ("speech", "cpu"): "openai/whisper-base",
    ("speech", "cuda"): "openai/whisper-large-v3-turbo",
    ("vision", "cpu"): "Salesforce/blip-image-captioning-large",
    ("vision", "cuda"): "Salesforce/blip-image-captioning-large",
}
_PROBE = "from model_runtime.devices import probe_cuda; print(*probe_cuda())"
_NO_DRIVER = CudaProbe(0, "this machine has no NVIDIA driver")
# On a private Ray every CPU replica has to fit, however few cores there are.
_PRIVATE_BUNDLE_CPUS = 0.001


def check_surroundings(settings: Settings) -> None:
    """Checks ports, TLS and Redis, which the gateway would do only after the downloads."""
    with contextlib.ExitStack() as bound:
        for name, port in ports.public_ports(settings).items():
            bound.enter_context(ports.bind(settings.host, port, name))
    if settings.wyoming_port is not None and importlib.util.find_spec("wyoming") is None:
        raise StartupError("--wyoming-port needs an extra: pip install 'slotstream[wyoming]'")
    ports.check_tls(settings)
    if settings.redis_url:
        asyncio.run(_check_redis(settings.redis_url))


async def _check_redis(url: str) -> None:
    directory = open_directory(url, token=secrets.token_hex())
    try:
        await directory.check()
    finally:
        await directory.close()


def local_gpus(device: str, probe: Callable[[], CudaProbe] | None = None) -> int:
    """Returns how many of this machine's GPUs `--device` asks for, and says why if it is none."""
    if device == "cpu":
        return 0
    has_driver = _has_nvidia_driver()
    found = (probe or _probe_in_child)() if has_driver else _NO_DRIVER
    if device == "cuda" and not found.devices:
        raise found.error()
    if has_driver and not found.devices and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        _warn_once(f"Running on the CPU: there is an NVIDIA driver, but {found.why_none}")
    return found.devices


def _has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


@functools.cache
def _probe_in_child() -> CudaProbe:
    """Only torch knows whether it can use the driver, and it would cost this process 300 MB."""
    probe = subprocess.run([sys.executable, "-c", _PROBE], capture_output=True, text=True)
    if probe.returncode:
        cause = probe.stderr.strip().rpartition("\n")[2]
        raise StartupError(f"torch could not look for GPUs: {cause}")
    devices, _, why_none = probe.stdout.splitlines()[-1].partition(" ")
    return CudaProbe(int(devices), why_none)


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)


def settle(settings: Settings, gpus: int) -> Settings:
    """Chooses the device and the models. Folders become absolute: workers run elsewhere."""
    device = settings.device if settings.device != "auto" else "cuda" if gpus else "cpu"
    defaults = [DEFAULT_MODELS[kind, device] for kind in ("speech", "vision")]
    models = settings.models or tuple(map(ModelEntry.model_validate, defaults))
    # A default model that is also listed as loadable is simply loaded.
    loadable = [m for m in settings.loadable if m.name not in {each.name for each in models}]
    lists = {"models": tuple(map(_absolute, models)), "loadable": tuple(map(_absolute, loadable))}
    return settings.model_copy(update={"device": device, **lists})


def _absolute(model: ModelEntry) -> ModelEntry:
    folder = Path(model.source).expanduser()
    local = {"source": str(folder.absolute()), "revision": None}
    return model.model_copy(update=local) if folder.is_dir() else model


def fetch_models(settings: Settings, *, weights: bool) -> None:
    """Refuses a model that cannot be served before it downloads the weights of any."""
    for model in settings.listed_models:
        for warning in open_checkpoint(model.checkpoint, weights=False).spec.warnings:
            logger.warning("%s: %s", model.name, warning)
    for model in settings.models if weights else ():
        open_checkpoint(model.checkpoint)


def make_plan(settings: Settings, gpus: int, nodes: int = 1) -> PlacementPlan:
    """Plans the replicas of settled settings, for the `gpus` that are free now."""
    models = [
        (settings.replica_config(model), model.replicas or settings.replicas)
        for model in settings.listed_models
    ]
    private, on_cpu = settings.ray_address is None, settings.device == "cpu"
    for config, count in models:
        if private and not on_cpu and count > gpus:
            raise StartupError(
                f"{count} replicas of {config.name} need {count} GPUs, and this machine has {gpus}"
            )
    loaded = {model.name for model in settings.models}
    replicas = spread(models, nodes if on_cpu else gpus)
    cpus = _PRIVATE_BUNDLE_CPUS if private else settings.threads or 1
    return PlacementPlan(
        tuple(replace(each, preload=each.config.name in loaded) for each in replicas),
        {"CPU": cpus} if on_cpu else {"GPU": 1},
        settings.idle_unload,
        settings.node_timeout,
    )


def plan_for_machine(settings: Settings) -> tuple[Settings, PlacementPlan]:
    """Settles and plans for this machine, and downloads the models."""
    gpus = local_gpus(settings.device)
    settings = settle(settings, gpus)
    if settings.executor == "thread" and gpus:
        if any((model.replicas or settings.replicas) > 1 for model in settings.listed_models):
            raise StartupError("--executor thread uses one GPU; for more, use --executor process")
        gpus = 1
    # Its weights are downloaded when it is loaded, perhaps weeks later, and must fit its config.
    settings = settings.model_copy(update={"loadable": tuple(map(_pinned, settings.loadable))})
    plan = make_plan(settings, gpus)
    fetch_models(settings, weights=True)
    return settings, plan


class ClusterSize(NamedTuple):
    nodes: int  # with a free CPU
    gpus: int
    free_gpus: int


def plan_for_cluster(settings: Settings, size: ClusterSize) -> tuple[Settings, PlacementPlan]:
    settings = settle(settings, size.gpus)
    fetch_models(settings, weights=False)
    # Each node downloads the weights for itself, perhaps much later, and must get the same ones.
    pinned = {key: tuple(map(_pinned, getattr(settings, key))) for key in ("models", "loadable")}
    settings = settings.model_copy(update=pinned)
    return settings, make_plan(settings, size.free_gpus, size.nodes)


def _pinned(model: ModelEntry) -> ModelEntry:
    commit = open_checkpoint(model.checkpoint, weights=False).commit
    return model.model_copy(update={"revision": commit})
