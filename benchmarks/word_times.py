"""Compares two models' word times, on the words that both got right."""

from collections.abc import Sequence
from difflib import SequenceMatcher

from benchmarks.scoring import plain_words

TOLERANCE = 0.2  # seconds

# A word as it is written, and its start in seconds.
WordStarts = Sequence[tuple[str, float]]


def shared_words(reference: str, ours: WordStarts, theirs: WordStarts) -> list[tuple[int, int]]:
    """Returns the index in each list of every word of the reference that both have."""
    spoken = [_bare(word) for word in reference.replace("-", " ").split()]

    def right(words: WordStarts) -> dict[int, int]:
        written = [_bare(word) for word, _ in words]
        blocks = SequenceMatcher(None, spoken, written, autojunk=False).get_matching_blocks()
        return {block.a + i: block.b + i for block in blocks for i in range(block.size)}

    in_ours, in_theirs = right(ours), right(theirs)
    return [(index, in_theirs[word]) for word, index in in_ours.items() if word in in_theirs]


def start_errors(reference: str, ours: WordStarts, theirs: WordStarts) -> list[float]:
    """Returns how many seconds later than theirs each shared word of ours starts."""
    return [ours[i][1] - theirs[j][1] for i, j in shared_words(reference, ours, theirs)]


def percent_close(errors: Sequence[float]) -> float:
    return 100 * sum(round(abs(error), 3) <= TOLERANCE for error in errors) / len(errors)


def _bare(word: str) -> str:
    return "".join(plain_words(word))
