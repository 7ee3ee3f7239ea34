"""`slotstream serve`, `status` and `stop`."""

import inspect
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import typer
from pydantic import ByteSize
from pydantic.fields import FieldInfo

from model_runtime.config import StartupError
from slotstream.cli.terminal import FAILED, print_table, say
from slotstream.logs import JsonFormatter, log_to_stderr
from slotstream.settings import Settings
from slotstream.settings_loader import load_settings

logger = logging.getLogger(__name__)

# In Ray, for the actors of the detached service.
_NAMESPACE = "slotstream"
# Flags that may be repeated are named for one item.
_REPEATED = {"models": "--model", "loadable": "--loadable", "api_keys": "--api-key"}
_METAVARS = {
    "models": "[NAME=]ID_OR_FOLDER",
    "loadable": "[NAME=]ID_OR_FOLDER",
    "idle_unload": "SECONDS",
    "device": "auto|cpu|cuda",
    "precision": "auto|float32|float16|bfloat16|int8",
    "kernels": "auto|amx|avx512_vnni|avx_vnni|avx2|neon|torch",
    "executor": "ray|process|thread",
    "max_upload_bytes": "SIZE",
    "media_memory": "SIZE",
    "log_level": "debug|info|warning|error",
    "log_format": "text|json",
    "tls_cert": "FILE",
    "tls_key": "FILE",
}
# By the last word of a setting's name. Any other takes a number.
_KINDS = {"timeout": "SECONDS", "seconds": "SECONDS", "keys": "KEY"} | {
    word: word.upper() for word in ("host", "port", "address", "url", "key")
}

RayAddress = Annotated[
    str,
    typer.Option(
        envvar="SLOTSTREAM_RAY_ADDRESS", metavar="ADDRESS", help="The cluster, as for `serve`."
    ),
]


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    """Values stay text, so that `Settings` checks them as it checks variables and the file."""
    flag = _REPEATED.get(name, "--" + name.replace("_", "-"))
    text = field.description or ""
    if field.default not in (None, ()) or isinstance(field.default, bool):
        default = field.default
        text += (
            f" Default: {default.human_readable() if isinstance(default, ByteSize) else default}."
        )
    kind: Any
    if field.annotation in (bool, bool | None):
        kind, option = bool | None, typer.Option(f"{flag}/--no-{flag[2:]}", help=text)
    else:
        kind = list[str] | None if name in _REPEATED else str | None
        metavar = _METAVARS.get(name) or _KINDS.get(name.rpartition("_")[2], "N")
        option = typer.Option(flag, metavar=metavar, help=text)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option]
    )


def _with_flags_for_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer one option for each setting in place of the command's `**flags`."""
    *own, _ = inspect.signature(command).parameters.values()
    parameters = [*own, *(_flag(name, field) for name, field in Settings.model_fields.items())]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


@_with_flags_for_settings
def serve(
    config: Annotated[
        Path | None,
        typer.Option(envvar="SLOTSTREAM_CONFIG", metavar="FILE", help="A YAML file of settings."),
    ] = None,
    **flags: Any,
) -> None:
    """Run the server.

    Each option is also a variable and a key of the config file: --http-port is
    SLOTSTREAM_HTTP_PORT and http_port. A flag beats a variable, which beats the file.
    """
    settings = load_settings(config, **{name: flags[name] for name in flags if flags[name] != []})
    log_to_stderr(settings.log_level, settings.log_format)
    if os.environ.get("SLOTSTREAM_API_KEY") and not settings.api_keys:
        logger.warning(
            "This server asks for no API key: SLOTSTREAM_API_KEY is for clients. "
            "To require one, set SLOTSTREAM_API_KEYS"
        )
    if not settings.detach:
        _serve_until_signalled(settings)
    elif settings.ray_address is None:
        raise StartupError("--detach needs a running Ray cluster: add --ray-address auto")
    else:
        with _detached(settings.ray_address) as detached:
            _announce(settings, *detached.start(settings))


def status(ray_address: RayAddress = "auto") -> None:
    """Show the detached service. Exits with 1 unless it serves every model."""
    with _detached(ray_address) as detached:
        found = detached.status()
    rows = [(part.name, part.state, part.host, part.restarts, part.detail) for part in found.parts]
    print_table(["Part", "State", "Node", ">Restarts", "Detail"], rows)
    print(f"Log: {found.log_file}")
    if not found.serving:
        raise typer.Exit(FAILED)


def stop(ray_address: RayAddress = "auto") -> None:
    """Let the detached service finish its requests, and remove it. Ray keeps running."""
    with _detached(ray_address) as detached:
        detached.stop()
    say("Slotstream has stopped")


@contextmanager
def _detached(ray_address: str) -> Iterator[ModuleType]:
    """Joins the cluster, and only then imports what manages its service, and so Ray."""
    from slotstream.launcher.executors.ray.session import joined_cluster

    with joined_cluster(ray_address, _NAMESPACE):
        from slotstream.launcher.executors.ray import detached

        yield detached


def _serve_until_signalled(settings: Settings) -> None:
    from slotstream.launcher.service import running_service

    def drain(*_: object) -> None:
        _on_signal(lambda number, _: os._exit(128 + number))
        logger.info("Finishing the running requests; a second signal exits at once")
        service.drain()

    with running_service(settings) as service:
        _on_signal(drain)
        _announce(settings, service.address, service.http_address)
        service.wait()


def _on_signal(handler: Callable[[int, Any], None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


def _announce(settings: Settings, address: str, http_address: str) -> None:
    """Tells whoever waits for the server, at any log level."""
    message = f"Slotstream is ready: gRPC on {address}, HTTP on {http_address}"
    if settings.log_format == "json":
        fields = {"fields": {"address": address, "http_address": http_address}}
        record = logger.makeRecord(
            logger.name, logging.INFO, "", 0, message, (), None, extra=fields
        )
        message = JsonFormatter().format(record)
    # One write, so that another thread's log line cannot split it.
    sys.stderr.write(f"{message}\n")
    sys.stderr.flush()
