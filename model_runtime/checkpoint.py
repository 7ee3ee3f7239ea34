"""Finds a checkpoint by hub name or folder, and refuses one that cannot be served. No torch."""

import functools
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer

from model_runtime.config import ModelSpec, StartupError
from model_runtime.families import SPEC_READERS
from model_runtime.folder import WEIGHT_FILES, Folder
from model_runtime.hub import from_hub


@dataclass(frozen=True)
class Checkpoint:
    folder: Folder
    spec: ModelSpec
    tokenizer: Tokenizer
    commit: str | None  # of a model from the hub


def open_checkpoint(source: str, *, weights: bool = True) -> Checkpoint:
    """Downloads what is missing, with progress. A gateway passes `weights=False`."""
    path = Path(source).expanduser()
    local = path.is_dir()
    if source.startswith((".", "/", "~")) and not local:
        raise StartupError(f"cannot serve {source}: there is no such folder")
    folder = Folder(path, source) if local else from_hub(source, weights=False)
    model_type = _read_model_type(folder)
    tokenizer = _read_tokenizer(folder)
    try:
        spec = SPEC_READERS[model_type](folder, tokenizer)
    except KeyError as error:
        raise folder.error(f"config.json lacks {error}") from error
    if weights and not local:  # Only now, so that no refusal comes after a long download.
        folder = from_hub(source, weights=True)
    if weights and not folder.has_weights():
        _refuse_other_formats(folder)
        missing = [name for name in folder.weight_files() if not folder.has(name)]
        raise folder.error(f"it lacks {', '.join(missing) or ' or '.join(WEIGHT_FILES)}")
    return Checkpoint(folder, spec, tokenizer, None if local else folder.path.name)


def _read_model_type(folder: Folder) -> str:
    config = folder.json("config.json")
    if "model_type" not in config:
        _refuse_other_formats(folder)
    if not folder.has("config.json"):
        raise folder.error("it lacks config.json")
    if (model_type := config.get("model_type")) not in SPEC_READERS:
        raise folder.error(f"its model_type is {model_type!r}, not {' or '.join(SPEC_READERS)}")
    if config.get("quantization_config"):
        raise folder.error(
            "its weights are quantised; use the unquantised model, which a CPU runs in int8 anyway"
        )
    return str(model_type)


def _refuse_other_formats(folder: Folder) -> None:
    """For a folder that is known to lack ours. Repositories often hold several side by side."""
    if folder.has("adapter_config.json"):
        raise folder.error("it is a LoRA adapter; merge it into its base model and save that")
    if folder.has("model.bin") or "lang_ids" in folder.json("config.json"):
        raise folder.error("it is in CTranslate2's format; use the model it was converted from")


@functools.lru_cache(maxsize=4)
def _parse_tokenizer(content: bytes) -> Tokenizer:
    """Cached, because in one process the launcher, the gateway and each service all ask for it."""
    tokenizer: Tokenizer = Tokenizer.from_buffer(content)
    return tokenizer


def _read_tokenizer(folder: Folder) -> Tokenizer:
    # transformers would load an empty tokenizer, which decodes everything to "".
    if not folder.has_tokenizer():
        raise folder.error("it lacks tokenizer.json; copy the tokenizer files of its base model")
    tokenizer: Tokenizer
    try:
        if folder.has("tokenizer.json"):
            tokenizer = _parse_tokenizer((folder.path / "tokenizer.json").read_bytes())
        else:
            from transformers import AutoTokenizer  # Slow to import, and rarely needed.

            tokenizer = AutoTokenizer.from_pretrained(folder.path).backend_tokenizer
    except Exception as error:  # tokenizers raises nothing narrower.
        raise folder.error(f"its tokenizer cannot be read ({error})") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    # Users' text stays text: "<|endoftext|>" or "[SEP]" in a prompt is not that token.
    tokenizer.encode_special_tokens = True
    return tokenizer
