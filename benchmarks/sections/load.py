"""whisper-base under load: short work beside long, overload, killed workers, and 100,000 calls."""

import asyncio
import contextlib
import os
import signal
import statistics
import time
from collections.abc import AsyncIterator, Awaitable

import psutil

from benchmarks import conditions
from benchmarks.audio import cut, read_audio, silence
from benchmarks.data import Data, Sample
from benchmarks.flood import mixed_requests, offer
from benchmarks.instant_replica import gateway_process, instant_replica
from benchmarks.lag import paced
from benchmarks.machine import Machine
from benchmarks.peers.install import ROOT
from benchmarks.results import Findings, Table, Target, target
from benchmarks.server import Server, Setup
from benchmarks.task import BASE, STREAMS
from benchmarks.usage import cpu_seconds
from model_runtime.machine import process_memory
from slotstream import Segment, SlotstreamError, TextDelta
from slotstream.cli.load import percentile, run_load

_CLIPS = 40
_REQUESTS = 100_000
_MEDIA_MB = 1074  # the default of media_memory


async def measure(machine: Machine, data: Data) -> Findings:
    long = max(data.read("long"), key=lambda sample: sample.seconds)
    clips = [
        data.make(f"load-{number}", [cut(read_audio(clip.path), 0, 2)], "")
        for number, clip in enumerate(data.read("speech")[:_CLIPS])
    ]
    async with machine.serving(Setup((BASE,))) as server:
        await server.transcribe(clips[0])
        parts = [await _at_rest(server, "Ray"), await _overload(server, data, long)]
        parts += [await _beside_long_files(server, data, clips, long)]
        parts += [await _kills(server, clips[0], long)]
    async with machine.serving(Setup((BASE,), executor="process")) as server:
        parts += [await _at_rest(server, "processes")]
    async with machine.idle("long files alone, and a gateway alone"):
        parts += [await _long_alone(machine, data, long), await _endurance(data, clips[0])]
    tables = [table for part in parts for table in part.tables]
    return Findings(tables=tables, targets=[each for part in parts for each in part.targets])


async def _at_rest(server: Server, executor: str) -> Findings:
    await asyncio.sleep(5)
    before = cpu_seconds(server.pid)
    await asyncio.sleep(seconds := 30)
    share = 100 * (cpu_seconds(server.pid) - before) / seconds
    name = f"An idle server on {executor}, share of a core"
    return Findings(targets=[target(name, share, "under", 2, "%")])


async def _beside_long_files(
    server: Server, data: Data, clips: list[Sample], long: Sample
) -> Findings:
    sentences = [read_audio(clip.path) for clip in data.read("speech") if clip.seconds < 5][:8]
    talk = read_audio(data.make("talk", (b for s in sentences for b in (s, silence(1.5))), "").path)

    async def clip_p95() -> float:
        latencies = []
        for clip in clips:
            await asyncio.sleep(0.3)  # So that the long files are under way again.
            latencies += (await run_load(server.transcribe, [clip], 1)).latencies
        return percentile(latencies, 95)

    async def live_lag() -> float:
        began = time.monotonic()
        events = server.client.transcribe_live(paced(talk, began), language="en")
        late = {
            e.window: time.monotonic() - began - e.end
            async for e in events
            if isinstance(e, Segment)
        }
        return statistics.fmean(late.values())

    idle = await clip_p95(), await live_lag()
    async with _long_files(server, long, STREAMS):
        await asyncio.sleep(5)
        busy = await clip_p95(), await live_lag()
    names = "A 2 s clip, p95 latency", "A live stream, mean lag of final text"
    rows = list(zip(names, idle, busy, strict=True))
    table = Table(
        title=f"Beside {STREAMS} recordings of {long.seconds:.0f} s",
        columns=["What", "Idle, s", "Beside them, s"],
        rows=[[name, f"{alone:.2f}", f"{beside:.2f}"] for name, alone, beside in rows],
    )
    targets = [target(f"{name}, over idle", b / a, "at most", 3, "×") for name, a, b in rows]
    return Findings(tables=[table], targets=targets)


@contextlib.asynccontextmanager
async def _long_files(server: Server, long: Sample, count: int) -> AsyncIterator[None]:
    async def keep_sending() -> None:
        with contextlib.suppress(SlotstreamError):
            while True:
                await server.transcribe(long)

    tasks = [asyncio.create_task(keep_sending()) for _ in range(count)]
    yield
    if any(task.done() for task in tasks):
        raise RuntimeError("a long file failed")
    await server.client.evict(all=True)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


async def _overload(server: Server, data: Data, long: Sample) -> Findings:
    """With Ray, the gateway is the process of `serve` itself."""
    gateway, samples = psutil.Process(server.pid), data.read("speech")
    files = [sample.path.read_bytes() for sample in samples]
    capacity = len(samples) / (await run_load(server.transcribe, samples, STREAMS)).seconds

    async def many_long_files() -> list[float]:
        async with _long_files(server, long, 64):
            await asyncio.sleep(20)
        return []

    async def watched(name: str, load: Awaitable[list[float]]) -> None:
        task, peak, threads = asyncio.ensure_future(load), 0.0, 0
        while not (await asyncio.wait([task], timeout=0.5))[0]:
            peak, threads = max(peak, megabytes()), max(threads, gateway.num_threads())
        await asyncio.sleep(6)
        after, slowest = megabytes(), max(task.result(), default=0)
        refused = [str(len(task.result())), f"{slowest:.2f}"] if slowest else ["0", ""]
        rows.append([name, *refused, str(threads), *(f"{mb:.0f}" for mb in (idle, peak, after))])
        if slowest:
            targets.append(target(f"{name}, slowest refusal", slowest, "at most", 1, " s"))
        targets.append(target(f"{name}, memory added", peak - idle, "at most", _MEDIA_MB, " MB"))
        targets.append(target(f"{name}, memory kept", 100 * (after / idle - 1), "at most", 20, "%"))

    def megabytes() -> float:
        return process_memory(gateway) / 1e6

    await asyncio.sleep(3)
    idle, rows, targets = megabytes(), list[list[str]](), list[Target]()
    await watched("Ten times the load", offer(server.address, files, 10 * capacity, 20))
    await watched("600 calls at once", offer(server.address, files, 6000, 0.1))
    await watched("64 long recordings", many_long_files())
    columns = ["Load", "Refused", "Slowest refusal, s", "Threads", "Idle, MB", "Peak", "After"]
    title = f"The gateway, on a server that carries {capacity:.1f} clips a second"
    return Findings(tables=[Table(title=title, columns=columns, rows=rows)], targets=targets)


async def _kills(server: Server, clip: Sample, long: Sample) -> Findings:
    expected, targets = (await server.transcribe(long)).text, []
    for role in "encoder", "decoder", "cache":
        pid, answered, text = getattr(await server.replica(), role).pid, None, ""
        async for event in server.client.transcribe_stream(long.path, language="en", seed=0):
            if isinstance(event, TextDelta) and answered is None:
                os.kill(pid, signal.SIGKILL)
                answered = asyncio.create_task(run_load(server.transcribe, [clip], 1))
            text += event.text if isinstance(event, Segment) else ""
        if text.strip() != expected or answered is None:
            raise RuntimeError(f"the running request changed when the {role} was killed")
        name = f"An answer after the {role.replace('cache', 'cache daemon')} is killed"
        targets.append(target(name, (await answered).seconds, "at most", 10, " s"))
    return Findings(targets=targets)


async def _long_alone(machine: Machine, data: Data, long: Sample) -> Findings:
    if not data.other_checkout:
        return Findings()
    checkouts, seconds = (ROOT, data.other_checkout), [0.0, 0.0]
    servers = [Server(Setup((BASE,)), machine.logs / f"load-{n}.log", checkouts[n]) for n in (0, 1)]
    async with contextlib.AsyncExitStack() as stack:
        for server in servers:
            stack.push_async_callback(server.stop)
            await server.start()
            await server.wait_until_compiled()
        for n in (0, 1, 1, 0) * 2:
            seconds[n] += (await run_load(servers[n].transcribe, [long] * STREAMS, STREAMS)).seconds
    name = f"{STREAMS} long files alone, throughput to {conditions.commit(data.other_checkout)}"
    return Findings(targets=[target(name, 100 * seconds[1] / seconds[0], "at least", 100, "%")])


async def _endurance(data: Data, clip: Sample) -> Findings:
    fifth, wav = (100 * data.limit if data.limit else _REQUESTS) // 5, clip.path.read_bytes()
    seen = []
    async with (
        instant_replica(BASE, clip.seconds) as replica,
        gateway_process(ROOT, BASE, replica) as (pid, address, http_address),
    ):
        gateway = psutil.Process(pid)
        for _ in range(5):
            await mixed_requests(address, http_address, wav, fifth)
            await asyncio.sleep(2)
            seen.append((process_memory(gateway) / 1e6, gateway.num_threads(), gateway.num_fds()))
    table = Table(
        title="A gateway under mixed requests, with a replica that answers at once",
        columns=["Requests", "Memory, MB", "Threads", "Descriptors"],
        rows=[[f"{fifth * n:,}", *(f"{x:.0f}" for x in each)] for n, each in enumerate(seen, 1)],
    )
    memory, threads, files = (last - first for first, last in zip(seen[0], seen[-1], strict=True))
    after = f"after the first {fifth:,} requests"
    targets = [
        target(f"Growth of memory {after}", 100 * memory / seen[0][0], "at most", 5, "%"),
        target(f"More threads {after}", threads, "at most", 0),
        target(f"More descriptors {after}", files, "at most", 0),
    ]
    return Findings(tables=[table], targets=targets)
