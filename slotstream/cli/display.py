"""The part of a terminal that changes while work runs: arriving text, and a progress bar."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.text import Text

from slotstream.cli import terminal
from slotstream.client.results import Event, Retract, Segment, TextDelta

_SHOWN_CHARACTERS = 1500
_SHOWN_DRAFTS = 8


class Draft:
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
        provisional = "".join(
            f" {text.strip()}" for _, text in sorted(self._windows.copy().items())
        )
        text = Text(terminal.printable(self._final.lstrip()))
        return text.append(terminal.printable(provisional if text else provisional[1:]), "dim")


class Display:
    """Erases itself at the end, so a terminal is left with just what a pipe would have got."""

    def __init__(self, files: int = 1) -> None:
        console = Console(stderr=not sys.stdout.isatty())
        self._animated = console.file.isatty() and not console.is_dumb_terminal
        self._files = files
        self._drafts: list[Draft] = []
        self._progress = Progress(
            SpinnerColumn(),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("left"),
            TimeRemainingColumn(),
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
    def draft(self, name: str) -> Iterator[Draft]:
        self._drafts.append(draft := Draft(name))
        try:
            yield draft
        finally:
            self._drafts.remove(draft)

    def advance(self) -> None:
        self._progress.advance(self._task)

    def say(self, message: str) -> None:
        self._stop()
        terminal.say(message)
        self._start()

    def write(self, result: str) -> None:
        self._stop()
        terminal.write(result)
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


def _one_line(draft: Draft, width: int) -> Text:
    name, text = terminal.printable(draft.name)[-(width // 3) :], draft.text()
    line = Text.assemble((name, "cyan"), "  ", text[max(0, len(text) + len(name) + 3 - width) :])
    line.truncate(width, overflow="ellipsis")
    return line
