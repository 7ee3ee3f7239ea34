"""How many slots fit in the memory that is free."""

from dataclasses import dataclass

import torch

from cache_daemon.kv_cache import KVCacheLayout
from model_runtime.config import ModelSpec, ReplicaConfig, StartupError
from model_runtime.devices import Runtime
from model_runtime.machine import available_memory

_GIB = 1 << 30
# Cross slots beyond which a larger batch buys no throughput, by the device's type.
_MOST_USEFUL = {"cpu": 16, "cuda": 128}
# Activations, and on a GPU three CUDA contexts and the graphs.
_WORKSPACE = {"cpu": _GIB // 2, "cuda": 3 * _GIB}
_SELVES_PER_CROSS = 2
_FEWEST_SELVES = 5  # The usual number of beams.


@dataclass(frozen=True)
class MemoryPlan:
    layout: KVCacheLayout
    free: int  # bytes, like the rest
    reserved: int  # for weights and workspace

    def describe(self) -> str:
        layout = self.layout
        return (
            f"{layout.cross_slots} cross slots of {_size(layout.cross_bytes)} and"
            f" {layout.self_slots} self slots of {_size(layout.self_bytes)} make a pool of"
            f" {_size(layout.total_bytes)}; weights and workspace take about"
            f" {_size(self.reserved)}; {_size(self.free)} is free"
        )


def plan_memory(config: ReplicaConfig, spec: ModelSpec, runtime: Runtime, free: int) -> MemoryPlan:
    free = free if config.memory_bytes is None else min(free, config.memory_bytes)
    weight_size = 1 if runtime.precision == "int8" else runtime.dtype.itemsize
    reserved = _parameters(spec) * weight_size + _WORKSPACE[runtime.device.type]

    def plan(cross_slots: int) -> MemoryPlan:
        self_slots = config.self_slots or max(_SELVES_PER_CROSS * cross_slots, _FEWEST_SELVES)
        return MemoryPlan(KVCacheLayout.of(spec, runtime, cross_slots, self_slots), free, reserved)

    most = config.max_slots or _MOST_USEFUL[runtime.device.type]
    counts = [config.slots] if config.slots else range(most, 0, -1)
    for count in counts:
        if plan(count).layout.total_bytes + reserved <= free:
            return plan(count)
    smallest = plan(counts[-1]).describe()
    advice = "lower --slots or --self-slots" if config.slots or config.self_slots else "free some"
    raise StartupError(
        f"too little memory for {config.name}: {smallest}; {advice}, or serve a smaller model"
    )


def free_memory(runtime: Runtime) -> int:
    """Returns the bytes that are free on the device now."""
    if runtime.is_cuda:
        return torch.cuda.mem_get_info(runtime.device)[0]
    return available_memory()


def _parameters(spec: ModelSpec) -> int:
    encoder, decoder = spec.encoder, spec.decoder
    encoder_layer = spec.encoder_layer_parameters
    decoder_layer = decoder.hidden_size * (
        6 * decoder.hidden_size + 2 * encoder.hidden_size + 2 * decoder.intermediate_size
    )
    tables = 2 * spec.vocab_size * decoder.hidden_size
    return encoder.num_layers * encoder_layer + decoder.num_layers * decoder_layer + tables


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
