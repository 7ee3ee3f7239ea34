"""The encoder of each model family."""

from collections.abc import Callable
from typing import Any

from cache_daemon.kv_cache import KVCache
from encoder_svc.layers import EncoderModel
from encoder_svc.models.blip import BlipEncoder
from encoder_svc.models.canary import CanaryEncoder
from encoder_svc.models.whisper import WhisperEncoder
from model_runtime.checkpoint import Checkpoint
from model_runtime.config import ReplicaConfig
from model_runtime.devices import Runtime
from model_runtime.kernels.backends import choose_backend
from model_runtime.weights import Weights

_ENCODERS: dict[str, Callable[[ReplicaConfig, Any, Weights, KVCache], EncoderModel]] = {
    "whisper": WhisperEncoder,
    "canary": CanaryEncoder,
    "blip": BlipEncoder,
}


def load_encoder(
    config: ReplicaConfig, checkpoint: Checkpoint, runtime: Runtime, kv_cache: KVCache
) -> EncoderModel:
    spec = checkpoint.spec
    backend = choose_backend(runtime, spec.encoder.head_dim).for_encoder()
    weights = Weights(checkpoint.folder, runtime, backend)
    return _ENCODERS[spec.family](config, spec, weights, kv_cache)
