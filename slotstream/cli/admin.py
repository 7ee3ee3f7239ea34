"""The commands that show and free what a server holds."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.filesize import decimal
from typer import Option

from slotstream.cli import flags
from slotstream.cli.flags import OutputFormat
from slotstream.cli.terminal import json_line, print_table, printable, say, write
from slotstream.client.blocking import Client
from slotstream.client.connection import DEFAULT_ADDRESS
from slotstream.client.reports import Slot, SlotCounts

_TIMEOUT_SECONDS = 30

slots = typer.Typer(help="Show and free the cache's slots.")
models = typer.Typer(help="List a server's models, or load and unload them.")


_FormatFlag = Annotated[OutputFormat, Option("--format", help="json prints one object a line.")]
_ModelFlag = Annotated[str | None, Option(metavar="NAME", help="Only this model.")]
_ModelName = Annotated[str, typer.Argument(metavar="NAME", help="As `slotstream models` lists it.")]


@slots.command("list")
def list_slots(
    server: flags.Server = DEFAULT_ADDRESS,
    model: _ModelFlag = None,
    cached: Annotated[bool, Option("--cached", help="Also list slots kept for reuse.")] = False,
    format: _FormatFlag = OutputFormat.TEXT,
    api_key: flags.AdminKey = None,
    tls: flags.Tls = False,
    tls_ca: flags.TlsCa = None,
) -> None:
    """List the slots that requests hold."""
    with _connect(server, api_key, tls_ca or tls) as client:
        held = client.list_slots(model=model, include_cached=cached)
    if format is OutputFormat.JSON:
        _write_json(held)
    elif held:
        _print_slots(held)
    else:
        write(f"No slots are leased{' or cached' if cached else ''}.\n")


@slots.command()
def evict(
    server: flags.Server = DEFAULT_ADDRESS,
    request_id: Annotated[str | None, Option(metavar="ID", help="Only this request.")] = None,
    model: _ModelFlag = None,
    older_than: Annotated[
        float | None, Option(min=0, metavar="SECONDS", help="Only what is older than this.")
    ] = None,
    idle: Annotated[bool, Option("--idle", help="Only cached slots. No request ends.")] = False,
    everything: Annotated[bool, Option("--all", help="Every request and slot.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Report, and change nothing.")] = False,
    format: _FormatFlag = OutputFormat.TEXT,
    api_key: flags.AdminKey = None,
    tls: flags.Tls = False,
    tls_ca: flags.TlsCa = None,
) -> None:
    """End the requests that match every selector, and free their slots."""
    if not (request_id or model or idle or everything) and older_than is None:
        raise typer.BadParameter("choose with --request-id, --model, --older-than, --idle or --all")
    with _connect(server, api_key, tls_ca or tls) as client:
        evicted = client.evict(
            request_id=request_id,
            model=model,
            older_than_seconds=older_than,
            idle=idle,
            all=everything,
            dry_run=dry_run,
        )
    if format is OutputFormat.JSON:
        _write_json([evicted])
        return
    if evicted.slots:
        _print_slots(evicted.slots)
    ended, freed = ("Would end", "free") if dry_run else ("Ended", "freed")
    ids = f" ({', '.join(evicted.request_ids)})" if evicted.request_ids else ""
    write(
        f"{ended} {_count(evicted.request_ids, 'request')}{printable(ids)} and {freed}"
        f" {_count(evicted.slots, 'slot')}, {decimal(evicted.freed_bytes)}.\n"
    )


def requests(
    server: flags.Server = DEFAULT_ADDRESS,
    model: _ModelFlag = None,
    format: _FormatFlag = OutputFormat.TEXT,
    api_key: flags.AdminKey = None,
    tls: flags.Tls = False,
    tls_ca: flags.TlsCa = None,
) -> None:
    """List a server's running requests."""
    with _connect(server, api_key, tls_ca or tls) as client:
        running = client.list_requests(model=model)
    if format is OutputFormat.JSON:
        _write_json(running)
    elif running:
        rows = []
        for r in running:
            age, audio = _seconds(r.age_seconds), _seconds(r.audio_seconds)
            rows.append([r.request_id, r.model, r.kind, r.state, age, r.tokens, audio, r.gateway])
        headings = ["Request", "Model", "Kind", "State", ">Age", ">Tokens", ">Audio", "Gateway"]
        print_table(headings, rows)
    else:
        write("No requests are running.\n")


@models.callback(invoke_without_command=True)
def list_models(
    context: typer.Context,
    server: flags.Server = DEFAULT_ADDRESS,
    format: _FormatFlag = OutputFormat.TEXT,
    api_key: flags.ApiKey = None,
    tls: flags.Tls = False,
    tls_ca: flags.TlsCa = None,
) -> None:
    if command := context.invoked_subcommand:
        sources = (context.get_parameter_source(name) for name in context.params)
        if any(source and source.name == "COMMANDLINE" for source in sources):
            raise typer.BadParameter(f"put the options after `{command}`")
        return
    with _connect(server, api_key, tls_ca or tls) as client:
        served = client.list_models(include_unloaded=True)
    if format is OutputFormat.JSON:
        _write_json(served)
        return
    rows = []
    for m in served:
        kind = f"{m.kind} (default)" if m.is_default else m.kind
        # OpenAI's newer names would fill the screen. They go with whisper-1.
        names = [name for name in m.aliases if not name.startswith("gpt-")]
        aliases, abilities = ", ".join(names), ", ".join(m.abilities)
        replicas, beams = m.ready_replicas, m.limits.max_beams
        rows.append([m.name, kind, aliases, replicas, beams, abilities, m.state])
    print_table(["Model", "Kind", "Also called", ">Replicas", ">Beams", "Abilities", "State"], rows)


@models.command()
def load(
    name: _ModelName,
    server: flags.Server = DEFAULT_ADDRESS,
    api_key: flags.AdminKey = None,
    tls: flags.Tls = False,
    tls_ca: flags.TlsCa = None,
) -> None:
    """Serve a model that the server's settings list, and wait until it is warm."""
    with Client(server, api_key=api_key, tls=tls_ca or tls) as client:
        write(f"{printable(client.load_model(name).name)} is loaded.\n")


@models.command()
def unload(
    name: _ModelName,
    server: flags.Server = DEFAULT_ADDRESS,
    api_key: flags.AdminKey = None,
    tls: flags.Tls = False,
    tls_ca: flags.TlsCa = None,
) -> None:
    """Stop serving a model, and free its memory once its running requests have ended."""
    with Client(server, api_key=api_key, tls=tls_ca or tls) as client:
        if running := client.list_requests(model=name):
            say(f"waiting for {_count(running, 'request')}; `slots evict --model` would end them")
        write(f"{printable(client.unload_model(name).name)} is unloaded.\n")


def stats(
    server: flags.Server = DEFAULT_ADDRESS,
    format: _FormatFlag = OutputFormat.TEXT,
    api_key: flags.AdminKey = None,
    tls: flags.Tls = False,
    tls_ca: flags.TlsCa = None,
) -> None:
    """Show a server's load and counters."""
    with _connect(server, api_key, tls_ca or tls) as client:
        counters = client.stats()
    if format is OutputFormat.JSON:
        _write_json([counters])
        return
    rows = []
    for replica in counters.replicas:
        cache, decoder = replica.cache, replica.decoder
        mode = f"{cache.device} {cache.precision} {decoder.mode}" if replica.ready else "not ready"
        held = _in_use(cache.cross_slots), _in_use(cache.self_slots), cache.cross_slots.cached
        batch = f"{decoder.rows / max(decoder.steps, 1):.1f}"
        rows.append([replica.replica, mode, *held, cache.queued_windows, batch, replica.restarts])
    headings = ["Replica", "Runs as", ">Cross", ">Self", ">Cached", ">Queued", ">Batch"]
    print_table([*headings, ">Restarts"], rows)
    write("\n")
    rows = []
    for g in counters.gateways:
        up, audio = _seconds(g.uptime_seconds), _seconds(g.audio_seconds)
        ends = ", ".join(f"{n} {status}" for status, n in sorted(g.ended_requests.items()))
        load = g.running_requests + g.arriving_requests, g.refused_requests
        rows.append([g.gateway, up, *load, audio, g.fallbacks, ends])
    print_table(["Gateway", ">Up", ">Running", ">Refused", ">Audio", ">Fallbacks", "Ended"], rows)
    for replica in counters.replicas:
        for warning in (*replica.encoder.warnings, *replica.decoder.warnings):
            say(f"warning: {replica.replica}: {warning}")


@contextmanager
def _connect(server: str, api_key: str | None, tls: Path | bool) -> Iterator[Client]:
    client = Client(server, api_key=api_key, tls=tls, timeout=_TIMEOUT_SECONDS)
    with client, warnings.catch_warnings(record=True) as caught:
        yield client
    for warning in caught:
        say(f"warning: {warning.message}")


def _write_json(reports: Sequence[Any]) -> None:
    write("".join(json_line(asdict(report)) for report in reports))


def _print_slots(listed: Sequence[Slot]) -> None:
    rows = []
    for s in listed:
        slot, age, size = f"{s.kind} {s.index}", _seconds(s.age_seconds), decimal(s.bytes)
        rows.append([s.request_id or "-", s.model, s.replica, slot, s.state, age, s.tokens, size])
    print_table(["Request", "Model", "Replica", "Slot", "State", ">Age", ">Tokens", ">Size"], rows)


def _in_use(counts: SlotCounts) -> str:
    return f"{counts.leased + counts.quarantined}/{counts.total}"


def _count(things: Sequence[object], noun: str) -> str:
    return f"{len(things)} {noun}{'' if len(things) == 1 else 's'}"


def _seconds(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
