"""`slotstream convert`."""

import sys
from collections.abc import Iterator, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Context, Option

from slotstream.cli import files, formats
from slotstream.cli.formats import DEFAULTS
from slotstream.cli.saved import SavedResult, read_saved
from slotstream.cli.terminal import FAILED, describe, labelled, say, write
from slotstream.cli.transcripts import TranscriptFormat, TranscriptFormatter, text_lines


class _ConvertedFormat(StrEnum):
    TEXT = "text"
    SRT = "srt"
    VTT = "vtt"


def convert(
    context: Context,
    saved: Annotated[
        list[str],
        Argument(
            metavar="FILE",
            help="What --format json wrote, folders of it, or - for standard input.",
        ),
    ],
    format: Annotated[
        _ConvertedFormat, Option(help="With --output-dir, repeat it to write several.")
    ] = _ConvertedFormat.TEXT,
    output_dir: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="Write files there: talk.mp3.json gives talk.mp3.srt."),
    ] = None,
    max_line_width: formats.MaxLineWidth = DEFAULTS.max_line_width,
    max_lines: formats.MaxLines = DEFAULTS.max_lines,
    min_duration: formats.MinDuration = DEFAULTS.min_duration,
    max_duration: formats.MaxDuration = DEFAULTS.max_duration,
    min_gap: formats.MinGap = DEFAULTS.min_gap,
    max_chars_per_second: formats.MaxCharsPerSecond = DEFAULTS.max_chars_per_second,
    channel_names: formats.ChannelNames = None,
) -> None:
    """Turn saved JSON into text or subtitles, with no model or server."""
    wanted = [TranscriptFormat(each) for each in formats.chosen(context, format)]
    rules = formats.subtitle_rules(
        max_line_width, max_lines, min_duration, max_duration, min_gap, max_chars_per_second
    )
    formatter = TranscriptFormatter(rules, channel_names or None)
    found = files.find_saved(files.paths(saved))
    problems = [describe(error) for error in found.unreadable]
    results = _read_all(found.files, problems)
    if not (results or problems):
        raise typer.TyperException("the folders hold no JSON files")
    files.check_destination(wanted, len(results), output_dir)
    for name, (path, result) in results.items():
        try:
            for each in wanted:
                text = _render(formatter, each, result)
                if output_dir:
                    files.write_atomically(files.output_path(output_dir, name, each), text)
                else:
                    write(labelled(result.file, text) if len(results) > 1 else text)
        except (ValueError, OSError) as error:
            problems.append(_problem(path, error))
    untimed = [path for path, result in results.values() if result.lacks_word_times]
    if untimed and any(each.has_cues for each in wanted):
        count, first = len(untimed), untimed[0]
        say(f"saved without --word-timestamps, so cues are timed roughly: {count}, such as {first}")
    for path in dict.fromkeys(path for path, result in results.values() if result.ignores_an_edit):
        say(f'{path}: the whole "text" differs from the "segments" or "captions", which were used')
    for problem in problems:
        say(f"error: {problem}")
    if problems:
        raise typer.Exit(FAILED)


def _read_all(found: dict[Path, Path], problems: list[str]) -> dict[Path, tuple[Path, SavedResult]]:
    """Returns each result and the file that holds it, by the name that its outputs take."""
    results: dict[Path, tuple[Path, SavedResult]] = {}
    for path, own_name in found.items():
        try:
            data = sys.stdin.buffer.read() if path == files.STDIN else path.read_bytes()
            for name, result in _named(own_name, read_saved(data)):
                if name in results:
                    problems.append(f"{path}: {name} has a result in {results[name][0]} already")
                else:
                    results[name] = path, result
        except (ValueError, OSError) as error:
            problems.append(_problem(path, error))
    return results


def _named(name: Path, results: Sequence[SavedResult]) -> Iterator[tuple[Path, SavedResult]]:
    """One result is named after its file. Several are named as `--output-dir` would have done."""
    if len(results) == 1 and name.name != "-":
        yield name.with_suffix("") if name.suffix.lower() in files.SAVED else name, results[0]
        return
    names = files.below_common_folder([Path(result.file) for result in results])
    for below, result in zip(names, results, strict=True):
        yield name.parent / below, result


def _render(formatter: TranscriptFormatter, format: TranscriptFormat, saved: SavedResult) -> str:
    if not isinstance(saved.content, list):
        return formatter.whole(format, saved.file, saved.content)
    if format.has_cues:
        raise ValueError(f"captions have no times, so they cannot become {format}")
    return text_lines(saved.content)


def _problem(path: Path, error: Exception) -> str:
    return f"{path}: {describe(error).removeprefix(f'{path}: ')}"
