"""The model families, by the `model_type` of their config.json."""

from collections.abc import Callable

from tokenizers import Tokenizer

from model_runtime.config import ModelSpec
from model_runtime.families import blip, canary, whisper
from model_runtime.folder import Folder

SPEC_READERS: dict[str, Callable[[Folder, Tokenizer], ModelSpec]] = {
    "whisper": whisper.read_spec,
    "canary": canary.read_spec,
    "blip": blip.read_spec,
}
