"""What the commands print, and the part of a terminal that changes while they work.

Names and text come from files and servers, and stay plain text.
"""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Self

from rich import box, progress
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from slotstream.client.results import Event, Retract, Segment, TextDelta

# Exit statuses.
FAILED = 1
WRONG_USAGE = 2
REFUSED = 3
INTERRUPTED = 130  # as Typer gives for Ctrl-C

# Control characters, line separators, direction overrides, and file names' undecodable bytes.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """Escapes text to one line that cannot drive a terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def labelled(name: object, text: str) -> str:
    """Begins each line with the name of its input."""
    return "".join(f"{printable(name)}: {line}" for line in text.splitlines(keepends=True))


def json_line(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return _UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "\n"


def describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def write(result: str) -> None:
    """Writes to standard output, as UTF-8 whatever the locale."""
    sys.stdout.buffer.write(result.encode())
    sys.stdout.buffer.flush()


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a table. A heading that starts with ">" aligns its column to the right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        name = heading.lstrip(">")
        table.add_column(name, justify="left" if name == heading else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    # In a pipe, a row stays on one line for grep.
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


_SHOWN_CHARACTERS = 1500
_SHOWN_DRAFTS = 8


class LiveText:
    """The end of a request's text so far: what is final, then what is provisional."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._final = ""
        self._windows: dict[tuple[int, int], str] = {}

    def add(self, event: Event) -> None:
        if isinstance(event, TextDelta):
            key = event.window, event.channel
            self._windows[key] = self._windows.get(key, "") + event.text
        elif isinstance(event, Retract | Segment):
            self._windows.pop((event.window, event.channel), None)
        if isinstance(event, Segment):
            self._final = f"{self._final} {event.text.strip()}"[-_SHOWN_CHARACTERS:]

    def forget_final(self) -> None:
        self._final = ""

    def text(self) -> Text:
        # The drawing thread reads a copy, while the event loop changes the windows.
        windows = sorted(self._windows.copy().items())
        provisional = "".join(f" {text.strip()}" for _, text in windows)
        text = Text(printable(self._final.lstrip()))
        return text.append(printable(provisional if text else provisional[1:]), "dim")


class Display:
    """Shows arriving text and progress, and erases them: what stays is what a pipe gets."""

    def __init__(self, files: int = 1) -> None:
        console = Console(stderr=not sys.stdout.isatty())
        self._animated = console.file.isatty() and not console.is_dumb_terminal
        self._files = files
        self._drafts: list[LiveText] = []
        self._progress = progress.Progress(
            progress.SpinnerColumn(),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("left"),
            progress.TimeRemainingColumn(),
            console=console,
            speed_estimate_period=3600,
        )
        self._task = self._progress.add_task("", total=files)
        self._console = console
        self._live: Live | None = None

    def __enter__(self) -> Self:
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    @contextmanager
    def draft(self, name: str) -> Iterator[LiveText]:
        self._drafts.append(draft := LiveText(name))
        try:
            yield draft
        finally:
            self._drafts.remove(draft)

    def advance(self) -> None:
        self._progress.advance(self._task)

    def say(self, message: str) -> None:
        self._stop()
        say(message)
        self._start()

    def write(self, result: str) -> None:
        self._stop()
        write(result)
        self._start()

    def _start(self) -> None:
        if self._animated:
            self._live = Live(
                get_renderable=self._render,
                console=self._console,
                transient=True,
                refresh_per_second=12,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start()

    def _stop(self) -> None:
        if self._live:
            self._live.stop()

    def _render(self) -> RenderableType:
        width, height = self._console.size
        drafts = self._drafts[: max(1, min(_SHOWN_DRAFTS, height - 3))]
        if self._files == 1:
            lines = [line for draft in drafts for line in draft.text().wrap(self._console, width)]
            return Group(*lines[-max(1, height // 2) :])
        return Group(*(_one_line(draft, width) for draft in drafts), self._progress)


def _one_line(draft: LiveText, width: int) -> Text:
    name, text = printable(draft.name)[-(width // 3) :], draft.text()
    line = Text.assemble((name, "cyan"), "  ", text[max(0, len(text) + len(name) + 3 - width) :])
    line.truncate(width, overflow="ellipsis")
    return line
