"""Finds a checkpoint by hub name or folder, and refuses one that cannot be served. No torch."""

import contextlib
import functools
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from model_runtime.config import ModelSpec, StartupError
from model_runtime.families import SPEC_READERS
from model_runtime.folder import WEIGHT_FILES, Folder

_SMALL_FILES = ["*.json", "*.txt"]


@dataclass(frozen=True)
class Checkpoint:
    folder: Folder
    spec: ModelSpec
    tokenizer: Tokenizer


def open_checkpoint(source: str, *, weights: bool = True) -> Checkpoint:
    """Downloads what is missing, with progress. A gateway passes `weights=False`."""
    path = Path(source).expanduser()
    if source.startswith((".", "/", "~")) and not path.is_dir():
        raise StartupError(f"cannot serve {source}: there is no such folder")
    folder = Folder(path, source) if path.is_dir() else _from_hub(source, weights)
    _check_format(folder)
    model_type = folder.json("config.json").get("model_type")
    if model_type not in SPEC_READERS:
        known = " or ".join(SPEC_READERS)
        raise folder.error(f"its model_type is {model_type!r}, not {known}")
    tokenizer = _read_tokenizer(folder)
    try:
        spec = SPEC_READERS[model_type](folder, tokenizer)
    except KeyError as error:
        raise folder.error(f"config.json lacks {error}") from error
    if weights and not folder.has_weights():
        missing = [name for name in folder.weight_files() if not folder.has(name)]
        raise folder.error(f"it lacks {', '.join(missing) or ' or '.join(WEIGHT_FILES)}")
    return Checkpoint(folder, spec, tokenizer)


def _from_hub(source: str, weights: bool) -> Folder:
    def fetch(patterns: list[str], *, cached: bool = False) -> Folder:
        path = snapshot_download(source, allow_patterns=patterns, local_files_only=cached)
        return Folder(Path(path), source)

    # What is cached is used without a word to the hub.
    with contextlib.suppress(OSError, ValueError):
        folder = fetch(_SMALL_FILES, cached=True)
        described = folder.has("config.json") and _has_tokenizer(folder)
        if described and (folder.has_weights() or not weights):
            return folder
    try:
        folder = fetch(_SMALL_FILES)
        for name in WEIGHT_FILES:
            if weights and not folder.has_weights():
                folder = fetch([*_SMALL_FILES, name, *folder.weight_files()])
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        hint = "" if "/" in source else "; a hub name has its owner, as in openai/whisper-base"
        raise StartupError(
            f"cannot serve {source}: it is no folder, and the model hub did not give it ({cause})"
            + hint
        ) from error
    return folder


def _check_format(folder: Folder) -> None:
    if folder.has("adapter_config.json") and not folder.has_weights():
        raise folder.error("it is a LoRA adapter; merge it into its base model and save that")
    converted = folder.has("vocabulary.json") or folder.has("vocabulary.txt")
    if (converted or folder.has("model.bin")) and not folder.has_weights():
        raise folder.error("it is in CTranslate2's format; use the model it was converted from")
    if not folder.has("config.json"):
        raise folder.error("it lacks config.json")


def _has_tokenizer(folder: Folder) -> bool:
    byte_pairs = folder.has("vocab.json") and folder.has("merges.txt")
    return folder.has("tokenizer.json") or folder.has("vocab.txt") or byte_pairs


@functools.lru_cache(maxsize=4)
def _parse_tokenizer(content: bytes) -> Tokenizer:
    """Cached, because in one process the launcher, the gateway and each service all ask for it."""
    tokenizer: Tokenizer = Tokenizer.from_buffer(content)
    return tokenizer


def _read_tokenizer(folder: Folder) -> Tokenizer:
    # transformers would load an empty tokenizer, which decodes everything to "".
    if not _has_tokenizer(folder):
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
