"""Finds the files that a command line names, and gives each an output of its own."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

STDIN = Path("-")


def _suffixes(names: str) -> frozenset[str]:
    return frozenset(f".{name}" for name in names.split())


RECORDINGS = _suffixes(
    "3gp aac aif aiff amr avi caf flac gsm m4a m4b m4v mka mkv mov mp3 mp4 mpeg mpg mts oga ogg"
    " opus ts wav webm wma wmv"
)
IMAGES = _suffixes("avif bmp gif heic heif ico jfif jpeg jpg png tif tiff webp")
# What lies beside media in real folders, and what these commands write.
_SIDECARS = _suffixes(
    "aae csv cue db doc docx htm html ini json jsonl log m3u m3u8 md nfo pdf ppt pptx srt tsv txt"
    " vtt xml xmp yaml yml zip"
)


@dataclass
class FoundFiles:
    # Each file, with its path below the folder that holds all the arguments.
    files: dict[Path, Path] = field(default_factory=dict)
    # In a folder, but plainly of another kind, or a link to another folder.
    passed_over: list[Path] = field(default_factory=list)
    unreadable: list[OSError] = field(default_factory=list)


def find(arguments: Sequence[Path], other_media: frozenset[str]) -> FoundFiles:
    """Lists the media that the arguments name, with files of an unknown extension or none."""
    found = FoundFiles()
    folders = (_absolute(path) if path.is_dir() else _absolute(path).parent for path in arguments)
    root = os.path.commonpath(list(folders))
    seen: set[Path] = set()
    for argument in arguments:
        is_folder = argument != STDIN and argument.is_dir()
        for path in _walk(argument, other_media | _SIDECARS, found) if is_folder else [argument]:
            if (name := _absolute(path).relative_to(root)) not in seen:
                seen.add(name)
                found.files[path] = name
    return found


def output_path(folder: Path, name: Path, extension: str) -> Path:
    """Names an input's output. Its extension stays, or talk.mp3 and talk.wav would collide."""
    return folder / name.parent / f"{'stdin' if name.name == '-' else name.name}.{extension}"


def write_atomically(path: Path, text: str) -> None:
    # Named after its target, so that a run which follows a killed one leaves none behind.
    digest = hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]
    partial = path.with_name(f".{digest}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _absolute(path: Path) -> Path:
    """Normalises a path, and keeps its links: outputs take the name that the user sees."""
    return Path(os.path.normpath(path.absolute()))


def _walk(top: Path, unwanted: frozenset[str], found: FoundFiles) -> Iterator[Path]:
    try:
        paths = sorted(path for path in top.iterdir() if not path.name.startswith("."))
    except OSError as error:
        found.unreadable.append(error)
        return
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            yield from _walk(path, unwanted, found)
        # A broken link is taken, to be reported. A pipe would never end.
        elif path.suffix.lower() in unwanted or (path.exists() and not path.is_file()):
            found.passed_over.append(path)
        else:
            yield path
