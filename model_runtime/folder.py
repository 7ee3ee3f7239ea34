"""The files of a checkpoint in transformers' format."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from model_runtime.config import StartupError

# In the order of preference. Each may also be sharded, with an index beside the shards.
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class Folder:
    path: Path
    source: str  # as the user named it

    def has(self, name: str) -> bool:
        return (self.path / name).is_file()

    def json(self, name: str) -> dict[str, Any]:
        """The file's object, or an empty one if there is no such file."""
        if not self.has(name):
            return {}
        try:
            return dict(json.loads((self.path / name).read_bytes()))
        except (ValueError, TypeError) as error:
            raise self.error(f"{name} is not a JSON object ({error})") from error

    def weight_files(self) -> list[str]:
        """The names of the files that should hold the weights; shards may be missing."""
        for name in WEIGHT_FILES:
            if self.has(name):
                return [name]
            if index := self.json(f"{name}.index.json"):
                if not isinstance(index.get("weight_map"), dict):
                    raise self.error(f"{name}.index.json lacks weight_map")
                return sorted(set(index["weight_map"].values()))
        return []

    def has_weights(self) -> bool:
        names = self.weight_files()
        return bool(names) and all(map(self.has, names))

    def has_tokenizer(self) -> bool:
        byte_pairs = self.has("vocab.json") and self.has("merges.txt")
        return self.has("tokenizer.json") or self.has("vocab.txt") or byte_pairs

    def token_id(self, tokenizer: Tokenizer, token: str) -> int:
        found: int | None = tokenizer.token_to_id(token)
        if found is None:
            raise self.error(f"its tokenizer lacks the token {token}")
        return found

    def error(self, problem: str) -> StartupError:
        return StartupError(f"cannot serve {self.source}: {problem}")
