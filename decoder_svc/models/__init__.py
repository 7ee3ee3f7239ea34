"""The decoder of each model family."""

from collections.abc import Callable
from typing import Any

from decoder_svc.layers import DecoderModel
from decoder_svc.models.blip import BlipDecoder
from decoder_svc.models.canary import CanaryDecoder
from decoder_svc.models.whisper import WhisperDecoder
from model_runtime.checkpoint import Checkpoint
from model_runtime.devices import Runtime
from model_runtime.kernels.backends import choose_backend
from model_runtime.weights import Weights

_DECODERS: dict[str, Callable[[Any, Weights], DecoderModel]] = {
    "whisper": WhisperDecoder,
    "canary": CanaryDecoder,
    "blip": BlipDecoder,
}


def load_decoder(checkpoint: Checkpoint, runtime: Runtime) -> DecoderModel:
    spec = checkpoint.spec
    weights = Weights(checkpoint.folder, runtime, choose_backend(runtime, spec.decoder.head_dim))
    return _DECODERS[spec.family](spec, weights)
