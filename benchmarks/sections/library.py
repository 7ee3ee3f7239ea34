"""`slotstream transcribe` as a whole process, and the library's throughput beside the server's."""

import asyncio
import pickle
import statistics
import sys
import time
from asyncio.subprocess import PIPE, Process
from collections.abc import Sequence
from pathlib import Path

from benchmarks import conditions, library_script
from benchmarks.data import Data, Sample
from benchmarks.library_script import Pass
from benchmarks.machine import Machine
from benchmarks.peers.install import ROOT
from benchmarks.results import Findings, Table, target
from benchmarks.scoring import word_error_rate
from benchmarks.server import Server, Setup, environment
from benchmarks.task import BASE, STREAMS
from benchmarks.usage import cpu_seconds, peak_memory_until_exit
from slotstream.cli.load import run_load

_COMMAND = ("-m", "slotstream", "transcribe", "samples/speech.flac", "--device", "cpu")
_SCRIPT = ("-c", f"from {library_script.__name__} import main; main()")
_TIMED_RUNS = 3


async def measure(machine: Machine, data: Data) -> Findings:
    clips, warm_up = data.read("speech"), data.shortest_clip()
    checkouts = [ROOT, data.other_checkout] if data.other_checkout else [ROOT]
    async with machine.serving(Setup((BASE,))) as server:
        served = await _through_server(server, clips, warm_up)
    async with machine.idle("the library, and the command"):
        script = await _start(ROOT, _SCRIPT)
        embedded: Pass = pickle.loads(await _output(script, pickle.dumps((clips, warm_up))))
        runs = min(data.limit or _TIMED_RUNS, _TIMED_RUNS)
        costs = [await _cost_of_command(checkout, runs) for checkout in checkouts]

    audio = sum(clip.seconds for clip in clips)
    throughput = Table(
        title=f"{len(clips)} short clips on whisper-base, {STREAMS} at a time",
        columns=["Program", "Step", "Audio s/s", "Audio s per CPU s", "WER"],
        rows=[
            [
                *(name, each.mode, f"{audio / each.seconds:.1f}"),
                *(f"{audio / each.cpu_seconds:.1f}", f"{word_error_rate(clips, each.texts):.1f}"),
            ]
            for name, each in (("Library, from threads", embedded), ("Server", served))
        ],
    )
    commits = list(map(conditions.commit, checkouts))
    command = Table(
        title="`slotstream transcribe samples/speech.flac` as a whole process, with warm caches",
        columns=["Commit", "Median, s", "Peak memory, GB"],
        rows=[
            [commit, f"{seconds:.1f}", f"{peak / 1e9:.2f}"]
            for commit, (seconds, peak) in zip(commits, costs, strict=True)
        ],
    )
    ratio, (seconds, peak) = served.seconds / embedded.seconds, costs[0]
    targets = [
        target("The library's throughput, over the server's", ratio, "at least", 1, "×"),
        target("Peak memory of `slotstream transcribe`", peak / 1e9, "under", 1, " GB"),
    ]
    if data.other_checkout:
        name = f"Time of `slotstream transcribe`, over {commits[1]}'s"
        targets.append(target(name, seconds / costs[1][0], "at most", 0.5, "×"))
    return Findings(tables=[throughput, command], targets=targets)


async def _through_server(server: Server, clips: Sequence[Sample], warm_up: Sample) -> Pass:
    await server.transcribe(warm_up)
    # With its client, whose work the library does too.
    before = cpu_seconds(server.pid) + time.process_time()
    load = await run_load(server.transcribe, clips, STREAMS)
    used = cpu_seconds(server.pid) + time.process_time() - before
    return Pass((await server.replica()).decoder.mode, load.seconds, used, load.texts)


async def _cost_of_command(checkout: Path, runs: int) -> tuple[float, int]:
    """Returns the median seconds, and the peak bytes of a run of its own: sampling takes time."""
    await _output(await _start(checkout, _COMMAND))  # Warms the caches.
    watched = await _start(checkout, _COMMAND)
    _, peak = await asyncio.gather(_output(watched), peak_memory_until_exit(watched))
    times = []
    for _ in range(runs):
        began = time.monotonic()
        await _output(await _start(checkout, _COMMAND))
        times.append(time.monotonic() - began)
    return statistics.median(times), peak


async def _start(checkout: Path, arguments: Sequence[str]) -> Process:
    return await asyncio.create_subprocess_exec(
        *(sys.executable, *arguments),
        cwd=checkout,
        env=environment(checkout),
        stdin=PIPE,
        stdout=PIPE,
        stderr=PIPE,
    )


async def _output(process: Process, given: bytes = b"") -> bytes:
    output, errors = await process.communicate(given)
    if process.returncode or not output.strip():
        raise RuntimeError(f"status {process.returncode}:\n{errors.decode()[-2000:]}")
    return output
