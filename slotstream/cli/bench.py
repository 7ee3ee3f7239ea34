"""`slotstream bench`."""

import asyncio
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from slotstream.cli import flags
from slotstream.cli.files import IMAGES, find
from slotstream.cli.flags import OutputFormat
from slotstream.cli.load import Load, Reply, percentile, read_reply, run_load
from slotstream.cli.terminal import json_line, say, write
from slotstream.client.asynchronous import AsyncClient
from slotstream.client.connection import DEFAULT_ADDRESS, Unreachable
from slotstream.errors import SlotstreamError

_REPORT = """\
Requests     {requests}, {concurrency} at a time, in {seconds:.1f} s
Throughput   {requests_per_second:.2f} requests/s{speed}
First token  {first_token_p50:.3f} s median, {first_token_p95:.3f} s p95
Latency      {latency_p50:.3f} s median, {latency_p95:.3f} s p95
"""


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

    async def measure() -> tuple[Load, int | None]:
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
        return load, None if before is None or after is None else after - before

    load, reused = asyncio.run(measure())
    summary = _summarise(load, concurrency) | {"reused_windows": reused}
    audio = summary["audio_seconds_per_second"]
    report = _REPORT.format(**summary, speed=f", {audio:.1f} s of audio/s" if audio else "")
    write(json_line(summary) if format is OutputFormat.JSON else report)
    if reused or (reused is None and repeat > 1):
        say(
            "warning: media that the server has cached skips the encoder, which flatters these"
            " figures; serve with SLOTSTREAM_REUSE=false, or send new files"
        )


async def _reuse_hits(client: AsyncClient) -> int | None:
    """Counts the windows that skipped the encoder. None if the key may not read the counters."""
    try:
        return sum(replica.cache.reuse_hits for replica in (await client.stats()).replicas)
    except Unreachable:
        raise
    except SlotstreamError:
        return None


def _summarise(load: Load, concurrency: int) -> dict[str, Any]:
    requests = len(load.timings)
    audio_seconds = sum(each.reply.audio_seconds for each in load.timings)
    return {
        "requests": requests,
        "concurrency": min(concurrency, requests),
        "seconds": load.seconds,
        "requests_per_second": requests / load.seconds,
        "audio_seconds_per_second": audio_seconds / load.seconds if audio_seconds else None,
        **{f"first_token_p{p}": percentile(load.first_token_waits, p) for p in (50, 95)},
        **{f"latency_p{p}": percentile(load.latencies, p) for p in (50, 95)},
    }
