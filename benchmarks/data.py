"""The files to measure on: folders that each hold a manifest.jsonl with their references."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from benchmarks.audio import Samples, write_wav

Item = TypeVar("Item")


@dataclass(frozen=True)
class Sample:
    """A recording with its one transcript, or a photograph with its captions."""

    path: Path
    references: tuple[str, ...]
    seconds: float = 0.0
    language: str = "en"  # empty to have it detected
    prompt: str = ""

    @property
    def text(self) -> str:
        return self.references[0]


@dataclass(frozen=True)
class Data:
    root: Path
    scratch: Path  # for recordings that are made from the others
    limit: int | None = None  # on the files of each folder
    tail_clips: int = 48  # the clean English ones, in the study of the cached tail
    other_checkout: Path | None = None  # of Slotstream, which some sections measure too

    def read(self, folder: str) -> list[Sample]:
        lines = (self.root / folder / "manifest.jsonl").read_text("utf-8-sig").splitlines()
        samples = [
            Sample(
                self.root / folder / entry["file"],
                tuple(entry.get("captions") or [entry["text"]]),
                entry.get("seconds", 0.0) if "captions" in entry else entry["seconds"],
                entry.get("language", "en"),
            )
            for entry in map(json.loads, filter(str.strip, lines))
        ]
        return samples[: self.limit]

    def shortest_clip(self) -> Sample:
        return min(self.read("speech"), key=lambda clip: clip.seconds)

    def make(self, name: str, blocks: Iterable[Samples], text: str) -> Sample:
        """An English recording, as a WAV file."""
        path = self.scratch / f"{name}.wav"
        return Sample(path, (text,), write_wav(path, blocks))


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """At most `count` items, evenly spaced: a manifest lists one speaker after another."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]
