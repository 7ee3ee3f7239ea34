"""`slotstream bench`."""

import asyncio
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from slotstream.cli import flags
from slotstream.cli.files import IMAGES, find
from slotstream.cli.flags import OutputFormat
from slotstream.cli.load import Load, Reply, percentile, read_reply, run_load
from slotstream.cli.terminal import json_line, say, write
from slotstream.client.asynchronous import AsyncClient
from slotstream.client.connection import DEFAULT_ADDRESS, Unreachable
from slotstream.errors import SlotstreamError


@dataclass(frozen=True)
class _BenchSummary:
    requests: int
    concurrency: int
    seconds: float
    requests_per_second: float
    audio_seconds_per_second: float | None
    first_token_p50: float
    first_token_p95: float
    latency_p50: float
    latency_p95: float
    # Windows that skipped the encoder. None if the key may not read the server's counters.
    reused_windows: int | None


def bench(
    files: Annotated[
        list[Path],
        Argument(metavar="FILE...", help="Recordings or images, or folders of them.", exists=True),
    ],
    server: flags.Server = DEFAULT_ADDRESS,
    concurrency: flags.Concurrency = 8,
    repeat: Annotated[
        int, Option(min=1, max=10_000, metavar="N", help="Send each file this many times.")
    ] = 1,
    model: Annotated[str | None, Option(metavar="NAME", help="A served model's name.")] = None,
    language: Annotated[
        str | None, Option(metavar="CODE", help="Of the recordings. Default: detected.")
    ] = None,
    format: Annotated[OutputFormat, Option(help="json prints one object.")] = OutputFormat.TEXT,
    api_key: flags.ApiKey = None,
    tls: flags.Tls = False,
    tls_ca: flags.TlsCa = None,
) -> None:
    """Measure a running server's throughput and latency on your own files."""
    found = find(files, other_media=frozenset())
    if found.unreadable:
        raise found.unreadable[0]
    paths = list(found.files)
    images = sum(path.suffix.lower() in IMAGES for path in paths)
    if not paths or 0 < images < len(paths):
        raise BadParameter("give either recordings or images" + ", not both" * bool(paths))
    if images and language:
        raise BadParameter("--language is for recordings")

    async def measure() -> _BenchSummary:
        async with AsyncClient(server, api_key=api_key, tls=tls_ca or tls) as client:

            async def send(path: Path) -> Reply:
                try:
                    if images:
                        return await read_reply(client.caption_stream(path, model=model))
                    events = client.transcribe_stream(path, model=model, language=language)
                    return await read_reply(events)
                except SlotstreamError as error:
                    raise SlotstreamError(error.code, f"{path}: {error}") from None

            before = await _reuse_hits(client)
            load = await run_load(send, paths * repeat, concurrency)
            after = await _reuse_hits(client)
        reused = None if before is None or after is None else after - before
        return _summarise(load, concurrency, reused)

    summary = asyncio.run(measure())
    write(json_line(asdict(summary)) if format is OutputFormat.JSON else _describe(summary))
    if summary.reused_windows or (summary.reused_windows is None and repeat > 1):
        say(
            "warning: media that the server has cached skips the encoder, which flatters these"
            " figures; serve with SLOTSTREAM_REUSE=false, or send new files"
        )


async def _reuse_hits(client: AsyncClient) -> int | None:
    try:
        return sum(replica.cache.reuse_hits for replica in (await client.stats()).replicas)
    except Unreachable:
        raise
    except SlotstreamError:
        return None


def _summarise(load: Load, concurrency: int, reused_windows: int | None) -> _BenchSummary:
    requests = len(load.timings)
    audio_seconds = sum(each.reply.audio_seconds for each in load.timings)
    return _BenchSummary(
        requests,
        min(concurrency, requests),
        load.seconds,
        requests / load.seconds,
        audio_seconds / load.seconds if audio_seconds else None,
        *_median_and_p95(load.first_token_waits),
        *_median_and_p95(load.latencies),
        reused_windows,
    )


def _median_and_p95(values: Sequence[float]) -> tuple[float, float]:
    return percentile(values, 50), percentile(values, 95)


def _describe(summary: _BenchSummary) -> str:
    audio = summary.audio_seconds_per_second
    speed = f", {audio:.1f} s of audio/s" if audio else ""
    return (
        f"Requests     {summary.requests}, {summary.concurrency} at a time,"
        f" in {summary.seconds:.1f} s\n"
        f"Throughput   {summary.requests_per_second:.2f} requests/s{speed}\n"
        f"First token  {summary.first_token_p50:.3f} s median,"
        f" {summary.first_token_p95:.3f} s p95\n"
        f"Latency      {summary.latency_p50:.3f} s median, {summary.latency_p95:.3f} s p95\n"
    )
