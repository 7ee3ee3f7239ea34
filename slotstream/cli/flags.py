"""The options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option


class OutputFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


class PriorityChoice(StrEnum):
    LOW = "low"
    NORMAL = "normal"
    HIGH = "high"


Priority = Annotated[
    PriorityChoice | None,
    Option(help="On a busy server. [default: high if live, low for over 30 s, else normal]"),
]
Server = Annotated[
    str,
    Option(envvar="SLOTSTREAM_SERVER", metavar="HOST:PORT", help="The server's gRPC address."),
]
OptionalServer = Annotated[
    str | None,
    Option(
        envvar="SLOTSTREAM_SERVER",
        metavar="HOST:PORT",
        help="A server's gRPC address. Without one, the model runs in this process.",
    ),
]
ApiKey = Annotated[
    str | None, Option(envvar="SLOTSTREAM_API_KEY", metavar="KEY", help="The server's key.")
]
AdminKey = Annotated[
    str | None,
    Option(
        "--api-key",
        envvar=["SLOTSTREAM_ADMIN_KEY", "SLOTSTREAM_API_KEY"],
        metavar="KEY",
        help="The server's admin key.",
    ),
]
Tls = Annotated[bool, Option("--tls", help="Connect with TLS, trusting public authorities.")]
TlsCa = Annotated[
    Path | None,
    Option(
        envvar="SLOTSTREAM_TLS_CA",
        metavar="FILE",
        help="Connect with TLS, trusting the certificates in this PEM file.",
    ),
]
Wait = Annotated[
    float | None,
    Option(
        min=0,
        metavar="SECONDS",
        help="How long to wait for a busy, warming or absent server."
        " [default: 600, or 5 if it has never answered]",
    ),
]

Model = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="A served model's name or, without --server, a hub name or a folder.",
    ),
]
Device = Annotated[
    str | None, Option(metavar="auto|cpu|cuda", help="Without --server: where the model runs.")
]
Precision = Annotated[
    str | None, Option(metavar="NAME", help="Without --server: as for `slotstream serve`.")
]

OutputDir = Annotated[
    Path | None,
    Option(metavar="FOLDER", help="Write one file for each input: talk.mp3 gives talk.mp3.txt."),
]
SkipExisting = Annotated[
    bool, Option("--skip-existing", help="Skip inputs whose output file is already there.")
]
Concurrency = Annotated[int, Option(min=1, max=1024, metavar="N", help="Files in work at once.")]

NumBeams = Annotated[int | None, Option(metavar="N", help="Search with this many beams.")]
MaxNewTokens = Annotated[
    int | None, Option(metavar="N", help="The most tokens for each window or prompt.")
]
Temperature = Annotated[float | None, Option(metavar="T", help="Above 0, sample the tokens.")]
Seed = Annotated[int | None, Option(metavar="N", help="The same seed samples the same text.")]
RepetitionPenalty = Annotated[
    float | None, Option(metavar="X", help="Above 1, make repeated tokens less likely.")
]
SuppressWords = Annotated[
    list[str] | None,
    Option("--suppress-word", metavar="WORD", help="Never write this word. May be repeated."),
]
