"""Internal: the `slotstream` command."""

import os
import sys
from importlib.metadata import version
from typing import Annotated

import grpc
import typer

from model_runtime.config import StartupError
from slotstream.cli import admin
from slotstream.cli.bench import bench
from slotstream.cli.caption import caption
from slotstream.cli.convert import convert
from slotstream.cli.formats import FormatsCommand
from slotstream.cli.terminal import FAILED, REFUSED, WRONG_USAGE, describe, say
from slotstream.cli.transcribe import transcribe
from slotstream.distribution import CLIENT_ONLY, DISTRIBUTION, HAS_SERVER
from slotstream.errors import SlotstreamError

# Without a markup mode, help such as [NAME=]ID is shown as it is written.
app = typer.Typer(
    help="Streams Whisper and Canary transcripts and BLIP captions.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for writes in (transcribe, caption, convert):
    app.command(cls=FormatsCommand)(writes)
if HAS_SERVER:
    from slotstream.cli import serve

    for control in (serve.serve, serve.status, serve.stop):
        app.command()(control)
else:
    _ANY_OPTIONS = {"allow_extra_args": True, "ignore_unknown_options": True}

    @app.command("serve", hidden=True, context_settings=_ANY_OPTIONS)
    @app.command("status", hidden=True, context_settings=_ANY_OPTIONS)
    @app.command("stop", hidden=True, context_settings=_ANY_OPTIONS)
    def _needs_server() -> None:
        raise StartupError(CLIENT_ONLY)


for command in (admin.requests, admin.stats, bench):
    app.command()(command)
app.add_typer(admin.models, name="models")
app.add_typer(admin.slots, name="slots")


def _show_version(asked: bool) -> None:
    if asked:
        print(DISTRIBUTION, version(DISTRIBUTION))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Runs a command. Whatever stops it is told in one line."""
    # gRPC would print a line for each connection that a server closes.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="slotstream", standalone_mode=False))
    except typer.TyperException as error:
        message, status = error.format_message(), error.exit_code
        message += " (see --help)" if status == WRONG_USAGE else ""
    except SlotstreamError as error:
        message, status = str(error), REFUSED
        if error.code is grpc.StatusCode.UNAUTHENTICATED:
            message += "; give it with --api-key or its variable (see --help)"
    except (StartupError, OSError) as error:
        message, status = describe(error), FAILED
    say(f"error: {message}")
    sys.exit(status)
