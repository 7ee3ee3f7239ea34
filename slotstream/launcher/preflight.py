"""Resolves the settings and checks the machine before any worker starts, without torch."""

import asyncio
import contextlib
import ctypes
import functools
import importlib.util
import subprocess
import sys
from pathlib import Path

from model_runtime.checkpoint import open_checkpoint
from model_runtime.config import StartupError
from slotstream.gateway import ports
from slotstream.gateway.cluster.directory import open_directory
from slotstream.launcher.plan import PlacementPlan, spread
from slotstream.settings import ModelEntry, Settings

DEFAULT_MODELS = {
    ("speech", "cpu"): "openai/whisper-base",
    ("speech", "cuda"): "openai/whisper-large-v3-turbo",
    ("vision", "cpu"): "Salesforce/blip-image-captioning-large",
    ("vision", "cuda"): "Salesforce/blip-image-captioning-large",
}
_COUNT_GPUS = "from model_runtime.devices import cuda_device_count; print(cuda_device_count())"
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
    directory = open_directory(url, token="")
    try:
        await directory.check()
    finally:
        await directory.close()


def local_gpus(device: str) -> int:
    """How many of this machine's GPUs `--device` asks for."""
    if device == "cpu":
        return 0
    count, why_none = _count_gpus()
    if device == "cuda" and not count:
        raise StartupError(f"--device cuda: CUDA is not available, because {why_none}")
    return count


@functools.cache
def _count_gpus() -> tuple[int, str]:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0, "this machine has no NVIDIA driver"
    # Only torch knows whether it can use the driver, and it would cost this process 300 MB.
    probe = subprocess.run([sys.executable, "-c", _COUNT_GPUS], capture_output=True, text=True)
    if probe.returncode:
        cause = probe.stderr.strip().rpartition("\n")[2]
        raise StartupError(f"torch could not look for GPUs: {cause}")
    return int(probe.stdout.split()[-1]), "torch was built without it, or sees no GPU"


def settle(settings: Settings, gpus: int) -> Settings:
    """Chooses the device and the models. Folders become absolute: workers run elsewhere."""
    device = settings.device if settings.device != "auto" else "cuda" if gpus else "cpu"
    defaults = [DEFAULT_MODELS[kind, device] for kind in ("speech", "vision")]
    models = []
    for model in settings.models or map(ModelEntry.model_validate, defaults):
        folder = Path(model.source).expanduser()
        source = str(folder.absolute()) if folder.is_dir() else model.source
        models.append(model.model_copy(update={"source": source}))
    return settings.model_copy(update={"device": device, "models": tuple(models)})


def fetch_models(settings: Settings, *, weights: bool) -> None:
    """Refuses a model that cannot be served before it downloads the weights of any."""
    for model in settings.models:
        open_checkpoint(model.source, weights=False)
    for model in settings.models if weights else ():
        open_checkpoint(model.source)


def make_plan(settings: Settings, gpus: int) -> PlacementPlan:
    """Plans the replicas of settled settings, for the `gpus` that are free now."""
    models = [
        (settings.replica_config(model), model.replicas or settings.replicas)
        for model in settings.models
    ]
    private = settings.ray_address is None
    if settings.device == "cpu":
        cpus = _PRIVATE_BUNDLE_CPUS if private else settings.threads or 1
        return PlacementPlan(spread(models, 1), {"CPU": cpus})
    for config, count in models:
        if private and count > gpus:
            raise StartupError(
                f"{count} replicas of {config.name} need {count} GPUs, and this machine has {gpus}"
            )
    return PlacementPlan(spread(models, gpus), {"GPU": 1})


def plan_for_machine(settings: Settings) -> tuple[Settings, PlacementPlan]:
    """Settles and plans for this machine, and downloads the models."""
    gpus = local_gpus(settings.device)
    settings = settle(settings, gpus)
    if settings.executor == "thread" and gpus:
        if any((model.replicas or settings.replicas) > 1 for model in settings.models):
            raise StartupError("--executor thread uses one GPU; for more, use --executor process")
        gpus = 1
    plan = make_plan(settings, gpus)
    fetch_models(settings, weights=True)
    return settings, plan


def plan_for_cluster(
    settings: Settings, gpus: int, free_gpus: int
) -> tuple[Settings, PlacementPlan]:
    settings = settle(settings, gpus)
    # Each node downloads the weights for itself.
    fetch_models(settings, weights=False)
    return settings, make_plan(settings, free_gpus)
