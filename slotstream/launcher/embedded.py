"""The service as the library runs it: replicas and a gateway in one event loop, with no port."""

import asyncio
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from model_runtime.devices import choose_runtime, probe_cuda
from slotstream.gateway.cluster.directory import GatewayRecord, MemoryDirectory, ReplicaRecord
from slotstream.gateway.core import Gateway
from slotstream.gateway.models import ModelRegistry
from slotstream.gateway.speech import vad
from slotstream.launcher import preflight
from slotstream.launcher.executors.thread import ThreadExecutor
from slotstream.launcher.plan import PlacementPlan
from slotstream.launcher.supervisor import Supervisor
from slotstream.launcher.watch import first_of, report_failures
from slotstream.settings import ModelEntry, Settings
from slotstream.settings_loader import load_settings
from slotstream_protos.transport import IN_PROCESS

# Cross slots on a CPU, unless set: half a server's, since the pool counts against its host.
_CPU_SLOTS = 8
# Whatever variables are set for a server on the same machine.
_FIXED: dict[str, Any] = {
    "host": "127.0.0.1",
    "port": 0,
    "http_port": 0,
    "api_keys": (),
    "gateways": 1,
    "replicas": 1,
    "detach": False,
    "loadable": (),
}
_NO_TOKEN = ""  # Direct links check none.


class EmbeddedService:
    """Make it on the caller's thread, where its imports cannot race with the caller's own."""

    def __init__(self, models: Sequence[str], given: Mapping[str, Any]) -> None:
        self.settings = _settle(models, given)
        self._executor = ThreadExecutor(_plan(self.settings), IN_PROCESS)

    async def run(self, on_warm: Callable[[Gateway], None]) -> None:
        """Runs until it is cancelled. Raises `StartupError` if a model cannot be served."""
        await asyncio.to_thread(preflight.fetch_models, self.settings, weights=True)
        supervisor = Supervisor(self._executor, _NO_TOKEN, self.settings.hang_seconds)
        await first_of(supervisor.run(), self._run_gateway(supervisor, on_warm))

    async def _run_gateway(
        self, supervisor: Supervisor, on_warm: Callable[[Gateway], None]
    ) -> None:
        registry = await asyncio.to_thread(ModelRegistry, self.settings)
        if any(model.spec.kind == "speech" for model in registry):
            await asyncio.to_thread(vad.warm_up)
        gateway = Gateway(self.settings, registry, _NO_TOKEN, "engine")

        async def open_when_warm() -> None:
            await supervisor.wait_warm()
            while not gateway.ready:
                await asyncio.sleep(0.005)
            on_warm(gateway)
            await report_failures(supervisor.replicas)

        try:
            published = supervisor.keep_published(functools.partial(_publish, gateway))
            await first_of(published, open_when_warm())
        finally:
            await gateway.drain(0)
            await gateway.close()


async def _publish(
    gateway: Gateway, records: Sequence[ReplicaRecord]
) -> list[GatewayRecord] | None:
    directory = MemoryDirectory()
    await directory.publish(records)
    await gateway.exchange(directory, peer_address="")
    return await directory.gateways()


def default_model(kind: str, device: str) -> str:
    """Returns the "speech" or "vision" model that a server on this machine would serve."""
    on_gpu = device != "cpu" and preflight.local_gpus("auto", probe_cuda) > 0
    return preflight.DEFAULT_MODELS[kind, "cuda" if on_gpu else "cpu"]


def _settle(models: Sequence[str], given: Mapping[str, Any]) -> Settings:
    chosen = {name: value for name, value in given.items() if value is not None}
    # Compiling the step starts processes, so only an argument allows it, and no variable.
    chosen["compile_cached_only"] = "compile" not in chosen
    settings = load_settings(**(chosen | _FIXED), models=models)
    default = ModelEntry.model_validate(default_model("speech", settings.device))
    entries = settings.models or (default,)
    on_gpu = choose_runtime(settings.replica_config(entries[0])).is_cuda
    settings = settings.model_copy(update={"models": entries, "ray_address": None})
    return preflight.settle(settings, gpus=int(on_gpu))


def _plan(settings: Settings) -> PlacementPlan:
    plan = preflight.make_plan(settings, gpus=1)
    most = _CPU_SLOTS if settings.device == "cpu" else None
    replicas = (replace(r, config=replace(r.config, max_slots=most)) for r in plan.replicas)
    return replace(plan, replicas=tuple(replicas))
