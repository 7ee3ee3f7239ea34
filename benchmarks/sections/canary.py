"""Canary against transformers and the peers' turbo; one live stream; the server's memory."""

import asyncio
from dataclasses import replace

from benchmarks.audio import read_audio
from benchmarks.data import Data, Sample, spread
from benchmarks.machine import Machine
from benchmarks.peers.catalogue import CORES, TRANSFORMERS_CANARY
from benchmarks.results import Findings, Table, Target, speedup, target
from benchmarks.scoring import word_error_rate
from benchmarks.sections import live, turbo
from benchmarks.server import Server, Setup
from benchmarks.task import CANARY, STREAMS
from benchmarks.usage import with_peak_memory
from benchmarks.workload import Workload, measure_peer, measure_server, trial_table, try_layouts
from slotstream.cli.load import percentile

PEERS = (TRANSFORMERS_CANARY, *turbo.PEERS)
_CLIPS = STREAMS * max(2, CORES)
# A stream that does not keep up falls further behind with each second, far beyond this.
_MAX_LAG = 3.0


async def measure(machine: Machine, data: Data) -> Findings:
    clips, warm_up = data.read("speech"), data.shortest_clip()
    short = Workload(
        f"Canary, short clips, {STREAMS} streams", spread(clips, _CLIPS), STREAMS, warm_up
    )
    every = replace(short, name=f"Canary, all short clips, {STREAMS} streams", samples=clips)
    long = Workload("Canary, long recordings", data.read("long"), 1, warm_up)

    # A server of its own, so that its memory is watched from the start.
    async with machine.idle(CANARY):
        server = Server(Setup((CANARY,)), machine.logs / "canary.log")
        try:
            loading = await _start(server)
            ours = [await measure_server(each, server) for each in (short, every, long)]
            lags, keeps_up = await _live(server, min(long.samples, key=lambda each: each.seconds))
        finally:
            await server.stop()
    async with machine.idle("peers"):
        trials = await try_layouts(short, TRANSFORMERS_CANARY, STREAMS)
        transformers = await measure_peer(short, TRANSFORMERS_CANARY, trials[0].layout)
        turbos, turbo_trials = await turbo.race_peers(short)

    turbos = [run.model_copy(update={"program": f"{run.program}, turbo"}) for run in turbos]
    memory = max(loading, *(run.memory_bytes for run in ours)) / 1e9
    return Findings(
        runs=[ours[0], transformers, *turbos, *ours[1:]],
        tables=[lags, trial_table(short, [trials, *turbo_trials])],
        targets=[
            target(
                "Canary over transformers", speedup(ours[0], [transformers]), "at least", 4, "×"
            ),
            target("Canary over the fastest turbo", speedup(ours[0], turbos), "at least", 8, "×"),
            keeps_up,
            target("Canary, peak memory, loading included", memory, "under", 4, " GB"),
        ],
    )


async def _start(server: Server) -> int:
    """Returns the most bytes that the server held while it loaded and compiled."""

    async def start() -> None:
        await server.start()
        await server.wait_until_compiled()

    starting = asyncio.create_task(start())
    while not (server.running or starting.done()):
        await asyncio.wait([starting], timeout=0.01)
    return (await with_peak_memory(server.pid, starting, interval=0.5))[1]


async def _live(server: Server, recording: Sample) -> tuple[Table, Target]:
    transcript = await server.client.transcribe(
        recording.path, language=recording.language, word_timestamps=True, seed=0
    )
    speech = live.Speech(read_audio(recording.path), recording.language, transcript.words)
    (heard,) = await live.speak_at_once(server, [speech])
    median, p95 = percentile(heard.lags, 50), percentile(heard.lags, 95)
    errors = (word_error_rate([recording], [each.text]) for each in (heard, transcript))
    table = Table(
        title=f"Canary, one live stream of {recording.seconds:.0f} s",
        columns=["Median lag, s", "p95 lag, s", "Live WER, %", "WER of the file, %"],
        rows=[[f"{median:.2f}", f"{p95:.2f}", *(f"{each:.1f}" for each in errors)]],
    )
    return table, target("Canary, p95 lag of one live stream", p95, "under", _MAX_LAG, " s")
