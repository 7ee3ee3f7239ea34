"""Known sentences inside longer recordings, in the ways that make a model skip them."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import jiwer
import numpy as np

from benchmarks.audio import RATE, Samples, read_audio, silence
from benchmarks.data import Data, Sample
from benchmarks.scoring import english_words, plain_words

KINDS = ("quiet among loud", "repeated", "quoted in the prompt", "another language", "under noise")
_LEVEL = 0.07  # RMS of ordinary speech
_WRITTEN = 0.5  # the share of a sentence that must be found in its place


@dataclass(frozen=True)
class Mixture:
    kind: str
    recording: Sample
    parts: list[Sample]  # the clips, in order
    known: dict[int, tuple[float, float]]  # the times of the sentence, by its places among them

    def unwritten(self, text: str) -> list[tuple[float, float]]:
        """Returns the times of the sentence, or of those of its copies that the text lacks."""
        units = [_units(part.text) for part in self.parts]
        owners = [place for place, each in enumerate(units) for _ in each]
        reference = " ".join(unit for each in units for unit in each)
        (edits,) = jiwer.process_words(reference, " ".join(_units(text))).alignments
        same = (edit for edit in edits if edit.type == "equal")
        found = [owners[i] for edit in same for i in range(edit.ref_start_idx, edit.ref_end_idx)]
        return [t for n, t in self.known.items() if found.count(n) < _WRITTEN * len(units[n])]


def mixtures(data: Data, clips: Sequence[Sample], count: int, seed: int) -> Iterator[Mixture]:
    """Each has one sentence of 2 to 8 s, or a foreign one, and 2 to 4 other clips around it."""
    chance, foreign = random.Random(seed), data.read("multilingual")
    for index in range(count):
        kind = KINDS[index % len(KINDS)]
        known = chance.choice([clip for clip in clips if clip.seconds <= 8])
        if kind == "another language":
            known = foreign[index // len(KINDS) % len(foreign)]
        others = [clip for clip in clips if clip.seconds <= 12 and clip != known]
        parts = chance.sample(others, chance.randint(2, 4))
        place = chance.randint(0, len(parts))
        parts[place:place] = [known] * (chance.randint(2, 3) if kind == "repeated" else 1)
        blocks: list[Samples] = []
        times = {}
        for place, part in enumerate(parts):
            samples = _levelled(part)
            if part is known:
                start = sum(map(len, blocks)) / RATE
                samples = _obscured(samples, kind, chance)
                times[place] = start, start + len(samples) / RATE
            blocks += [samples, silence(chance.uniform(0.2, 0.8))]
        recording = replace(
            data.make(f"mixture-{seed}-{index}", blocks, ""),
            language="" if kind == "another language" else "en",
            prompt=known.text.capitalize() + "." if kind == "quoted in the prompt" else "",
        )
        yield Mixture(kind, recording, parts, times)


@cache
def _levelled(clip: Sample) -> Samples:
    samples = read_audio(clip.path)
    gain = min(_LEVEL / samples.std(), 0.99 / np.abs(samples).max())
    return np.asarray(samples * gain, np.float32)


def _obscured(samples: Samples, kind: str, chance: random.Random) -> Samples:
    if kind == "quiet among loud":
        return np.asarray(samples * 10 ** (-chance.uniform(20, 36) / 20), np.float32)
    if kind == "under noise":  # at a signal-to-noise ratio of 5 to 10 dB
        level = samples.std() * 10 ** (-chance.uniform(5, 10) / 20)
        noise = np.random.default_rng(chance.getrandbits(32)).normal(0, level, len(samples))
        return np.asarray(samples + noise, np.float32)
    return samples


def _units(text: str) -> list[str]:
    """Returns words, and single characters of the scripts that have no spaces or long words."""
    words = plain_words(" ".join(english_words(text)))
    return [unit for word in words for unit in (word if max(word) >= "\u1100" else [word])]
