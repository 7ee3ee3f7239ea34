"""The encoder of each model family."""

from collections.abc import Callable
from typing import Any

from cache_daemon.kv_cache import KVCache
from encoder_svc.layers import Encoder
from encoder_svc.models.blip import BlipEncoder
from encoder_svc.models.whisper import WhisperEncoder
from model_runtime.checkpoint import Checkpoint
from model_runtime.config import ReplicaConfig
from model_runtime.devices import Runtime
from model_runtime.weights import Weights

_ENCODERS: dict[str, Callable[[ReplicaConfig, Any, Weights, KVCache], Encoder]] = {
    "whisper": WhisperEncoder,
    "blip": BlipEncoder,
}


def load_encoder(
    config: ReplicaConfig, checkpoint: Checkpoint, runtime: Runtime, kv_cache: KVCache
) -> Encoder:
    weights = Weights(checkpoint.folder, runtime)
    return _ENCODERS[checkpoint.spec.family](config, checkpoint.spec, weights, kv_cache)
