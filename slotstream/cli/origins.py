"""Notes on an output which input it was made from, so that `--skip-existing` can tell them apart.

The note is an extended attribute: it moves with its file, and adds none to the output folder.
"""

import contextlib
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

_ATTRIBUTE = "user.slotstream.input"
_SAMPLE_BYTES = 1 << 14


@dataclass(frozen=True)
class Origin:
    fingerprint: str
    name: str  # as it was typed


def origin_of(path: Path) -> Origin | None:
    """Knows a file by its size and three samples, wherever it moves. None for a pipe."""
    if not path.is_file():
        return None
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for start in (0, size // 2, max(0, size - _SAMPLE_BYTES)):
            file.seek(start)
            digest.update(file.read(_SAMPLE_BYTES))
    return Origin(digest.hexdigest()[:32], str(path))


def note_origin(output: Path, origin: Origin) -> None:
    # Python has these calls only on Linux, and not every file system takes them.
    with contextlib.suppress(AttributeError, OSError):
        os.setxattr(output, _ATTRIBUTE, os.fsencode(f"{origin.fingerprint} {origin.name}"))


def noted_origin(output: Path) -> Origin | None:
    try:
        fingerprint, _, name = os.fsdecode(os.getxattr(output, _ATTRIBUTE)).partition(" ")
    except (AttributeError, OSError):
        return None
    return Origin(fingerprint, name)
