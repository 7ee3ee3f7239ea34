"""2,000 mixed requests on whisper-tiny, with cancels and evictions: does anything leak?"""

import asyncio
import random
from collections import Counter
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import grpc

from benchmarks.audio import read_audio, silence, to_pcm
from benchmarks.data import Data
from benchmarks.machine import Machine
from benchmarks.results import Findings, Table, target
from benchmarks.server import Server, Setup
from benchmarks.task import STREAMS, TINY
from benchmarks.usage import memory_bytes, open_files
from slotstream import AsyncClient, Segment, SlotstreamError, Started, TextDelta
from slotstream.cli.load import Reply, run_load
from slotstream.client.options import TranscribeOptions

_REQUESTS = 2000
_CLIPS = 16
_OPTIONS: dict[str, TranscribeOptions] = {
    "detected language": {"language": None},
    "word times": {"word_timestamps": True},
    "beams": {"num_beams": 3},
    "sampling": {"temperature": 0.4},
    "prompt": {"prompt": "Chapter one.", "hotwords": ["Slotstream"]},
}
_WEIGHTS = dict.fromkeys(_OPTIONS, 6) | {
    "plain": 38,
    "live": 4,
    "not audio": 4,
    "cancelled": 10,
    "evicted": 10,
    "after evicting the cached slots": 4,
}
# Any other failure ends the benchmark.
_EXPECTED = {"not audio": grpc.StatusCode.INVALID_ARGUMENT, "evicted": grpc.StatusCode.ABORTED}


@dataclass(frozen=True)
class _Request:
    kind: str
    path: Path
    # When it is cancelled or evicted: on admission, or in the middle of decoding.
    interrupt_at: type[Started | TextDelta]


@dataclass(frozen=True)
class _Snapshot:
    memory_bytes: int
    open_files: int
    recompilations: int
    restarts: int
    left_over: int  # requests that have not ended, and slots that are still leased
    endings: Counter[str]


async def measure(machine: Machine, data: Data) -> Findings:
    requests = _plan(data, 20 * data.limit if data.limit else _REQUESTS)
    half = len(requests) // 2
    snapshots = {}
    async with machine.serving(Setup((TINY,), reuse=True)) as server:
        for begin, end in [(0, half), (half, len(requests))]:
            await run_load(partial(_send, server.client), requests[begin:end], STREAMS)
            snapshots[end] = await _snapshot_when_idle(server)

    middle, last = snapshots.values()
    table = Table(
        title="The server during a soak of mixed requests, on whisper-tiny",
        columns=["Requests", "Memory, MB", "Open files", "How they ended"],
        rows=[
            [str(sent), f"{each.memory_bytes / 1e6:.0f}", str(each.open_files), _list(each.endings)]
            for sent, each in snapshots.items()
        ],
    )
    growth = (last.memory_bytes - middle.memory_bytes) / 1e6
    return Findings(
        tables=[table],
        targets=[
            target("Soak, growth of memory in the second half", growth, "under", 100, " MB"),
            target("Soak, more open files", last.open_files - middle.open_files, "at most", 0),
            target("Soak, recompilations", last.recompilations, "at most", 0),
            target("Soak, restarts", last.restarts, "at most", 0),
            target("Soak, requests and leases left over", last.left_over, "at most", 0),
        ],
    )


def _plan(data: Data, count: int) -> list[_Request]:
    # Each clip comes with several leads of silence, so that some requests miss the cache.
    paths = [
        data.make(f"soak-{index}-{lead}", [silence(lead / 10), read_audio(clip.path)], "").path
        for index, clip in enumerate(sorted(data.read("speech"), key=lambda c: c.seconds)[:_CLIPS])
        for lead in range(3)
    ]
    chance = random.Random(0)
    kinds = chance.choices(list(_WEIGHTS), list(_WEIGHTS.values()), k=count)
    return [
        _Request(kind, chance.choice(paths), chance.choice([Started, TextDelta])) for kind in kinds
    ]


async def _send(client: AsyncClient, request: _Request) -> Reply:
    options: TranscribeOptions = {"language": "en", **_OPTIONS.get(request.kind, {})}
    if request.kind == "after evicting the cached slots":
        await client.evict(idle=True)
    if request.kind == "live":
        events = client.transcribe_live([to_pcm(read_audio(request.path))], **options)
    else:
        media = b"This is not audio." if request.kind == "not audio" else request.path
        events = client.transcribe_stream(media, **options)

    text, request_id = "", None
    try:
        async with aclosing(events):
            async for event in events:
                if isinstance(event, Started):
                    request_id = event.request_id
                elif isinstance(event, Segment):
                    text += event.text
                if request_id and isinstance(event, request.interrupt_at):
                    if request.kind == "cancelled":
                        break
                    if request.kind == "evicted":
                        await client.evict(request_id=request_id)
                        request_id = None
    except SlotstreamError as error:
        if error.code is not _EXPECTED.get(request.kind):
            raise
    return Reply(text, None)


async def _snapshot_when_idle(server: Server) -> _Snapshot:
    await asyncio.sleep(2)  # The last cancellations are still on their way.
    stats = await server.client.stats()
    (replica,), (gateway,) = stats.replicas, stats.gateways
    unended = gateway.started_requests - sum(gateway.ended_requests.values())
    return _Snapshot(
        memory_bytes(server.pid),
        open_files(server.pid),
        replica.decoder.recompilations,
        replica.restarts,
        abs(unended) + len(await server.client.list_slots()),
        Counter(gateway.ended_requests),
    )


def _list(endings: Counter[str]) -> str:
    return ", ".join(f"{count} {status}" for status, count in endings.most_common() if count)
