"""What the commands print. Names and text come from files and servers, and stay plain text."""

import json
import re
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

# Exit statuses. Typer gives 130 for Ctrl-C.
FAILED = 1
WRONG_USAGE = 2
REFUSED = 3

# Control characters, line separators, direction overrides, and file names' undecodable bytes.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """One line that cannot drive a terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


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
    """Results are UTF-8 whatever the locale, as they are in files."""
    sys.stdout.buffer.write(result.encode())
    sys.stdout.buffer.flush()


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that starts with ">" is of a column of numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        justify_right = heading.startswith(">")
        table.add_column(
            heading.lstrip(">"), justify="right" if justify_right else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    # In a pipe, a row stays on one line for grep.
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)
