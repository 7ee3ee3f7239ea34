"""Finds the files that a command line names, and gives each an output of its own."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from typer import BadParameter

from slotstream.cli.origins import Origin, note_origin

STDIN = Path("-")


def _suffixes(names: str) -> frozenset[str]:
    return frozenset(f".{name}" for name in names.split())


RECORDINGS = _suffixes(
    "3gp aac aif aiff amr avi caf flac gsm m4a m4b m4v mka mkv mov mp3 mp4 mpeg mpg mts oga ogg"
    " opus ts wav webm wma wmv"
)
IMAGES = _suffixes("avif bmp gif heic heif ico jfif jpeg jpg png tif tiff webp")
SAVED = _suffixes("json jsonl")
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


def paths(names: Sequence[str]) -> list[Path]:
    if not all(names):  # As a path, an unset shell variable would mean this whole folder.
        raise BadParameter("a file name is empty")
    return [Path(name) for name in names]


def find(arguments: Sequence[Path], other_media: frozenset[str]) -> FoundFiles:
    """Lists the media that the arguments name, with files of an unknown extension or none."""
    unwanted = other_media | _SIDECARS
    return _find(arguments, lambda suffix: suffix not in unwanted)


def find_saved(arguments: Sequence[Path]) -> FoundFiles:
    """Lists the files that the arguments name, and the JSON in their folders."""
    return _find(arguments, SAVED.__contains__)


def below_common_folder(files: Sequence[Path]) -> list[Path]:
    """Returns paths that lead nowhere above it, whatever the given ones hold."""
    root = os.path.commonpath([_absolute(path).parent for path in files])
    return [_absolute(path).relative_to(root) for path in files]


def _find(arguments: Sequence[Path], wanted: Callable[[str], bool]) -> FoundFiles:
    found = FoundFiles()
    folders = (_absolute(path) if path.is_dir() else _absolute(path).parent for path in arguments)
    root = os.path.commonpath(list(folders))
    seen: set[Path] = set()
    for argument in arguments:
        is_folder = argument != STDIN and argument.is_dir()
        for path in _walk(argument, wanted, found) if is_folder else [argument]:
            if (name := _absolute(path).relative_to(root)) not in seen:
                seen.add(name)
                found.files[path] = name
    return found


def check_destination(formats: Sequence[str], inputs: int, output_dir: Path | None) -> None:
    """Refuses what standard output could not keep apart."""
    if output_dir:
        return
    if len(formats) > 1:
        raise BadParameter(f"{len(formats)} formats need --output-dir")
    if inputs > 1 and formats[0] in ("srt", "vtt"):
        raise BadParameter(f"subtitles for {inputs} files need --output-dir")


def output_path(folder: Path, name: Path, format: str) -> Path:
    """Names an input's output. Its extension stays, or talk.mp3 and talk.wav would collide."""
    extension = "txt" if format == "text" else format
    return folder / name.parent / f"{'stdin' if name.name == '-' else name.name}.{extension}"


def write_atomically(path: Path, text: str, origin: Origin | None = None) -> None:
    # Named after its target, so that a run which follows a killed one leaves none behind.
    digest = hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]
    partial = path.with_name(f".{digest}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        if origin:
            note_origin(partial, origin)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _absolute(path: Path) -> Path:
    """Normalises a path, and keeps its links: outputs take the name that the user sees."""
    return Path(os.path.normpath(path.absolute()))


def _walk(top: Path, wanted: Callable[[str], bool], found: FoundFiles) -> Iterator[Path]:
    try:
        paths = sorted(path for path in top.iterdir() if not path.name.startswith("."))
    except OSError as error:
        found.unreadable.append(error)
        return
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            yield from _walk(path, wanted, found)
        # A broken link is taken, to be reported. A pipe would never end.
        elif not wanted(path.suffix.lower()) or (path.exists() and not path.is_file()):
            found.passed_over.append(path)
        else:
            yield path
