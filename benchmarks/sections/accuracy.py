"""The default path's WER against float32's, on the files of the races. Nothing is timed."""

from dataclasses import replace

from benchmarks.audio import read_audio
from benchmarks.data import Data
from benchmarks.machine import Machine
from benchmarks.peers.catalogue import faster_whisper
from benchmarks.results import Findings, Run, Table, errors_above
from benchmarks.sections import long, short, turbo
from benchmarks.server import Setup
from benchmarks.task import BASE, TURBO
from benchmarks.workload import Workload, measure_peer, measure_server

PEERS = (faster_whisper(BASE),)


async def measure(machine: Machine, data: Data) -> Findings:
    workloads = {BASE: (short.workload(data), long.workload(data)), TURBO: turbo.workloads(data)}
    pairs: list[tuple[Run, Run, float]] = []  # ours, the other, and the points that we may add
    for model, each in workloads.items():
        async with machine.serving(Setup((model,))) as server:
            ours = [await measure_server(workload, server) for workload in each]
        # Only its text matters, so it is not worth compiling.
        async with machine.serving(Setup((model,), precision="float32", compile=False)) as server:
            for workload, run in zip(each, ours, strict=True):
                pairs.append((run, await measure_server(workload, server, "reference"), 0.5))

    joined = _joined(data)
    async with machine.serving(Setup((BASE,))) as server:
        ours_joined = await measure_server(joined, server)
    async with machine.idle("peers"):
        pairs.append((ours_joined, await measure_peer(joined, PEERS[0]), 1))

    table = Table(
        title="WER with default settings",
        columns=["Workload", "Files", "Slotstream, %", "Compared with", "Its WER, %"],
        rows=[
            [a.workload, str(a.files), f"{a.accuracy:.1f}", b.program, f"{b.accuracy:.1f}"]
            for a, b, _ in pairs
        ],
    )
    return Findings(tables=[table], targets=[errors_above(*pair) for pair in pairs])


def _joined(data: Data) -> Workload:
    """Many speakers in one recording, where a program that skips speech shows it."""
    clips = data.read("speech")
    text = " ".join(clip.text for clip in clips)
    recording = data.make("joined", (read_audio(clip.path) for clip in clips), text)
    return replace(long.workload(data), name="Short clips, joined", samples=[recording])
