"""Long recordings on whisper-base, one at a time: speed on full windows, and nothing lost."""

from dataclasses import replace

from benchmarks.audio import read_audio
from benchmarks.data import Data
from benchmarks.machine import Machine
from benchmarks.peers.catalogue import FASTER_WHISPER, SPEECH_PEERS
from benchmarks.results import Findings, Run, Target, speedup, target
from benchmarks.sections.short import FLOAT32
from benchmarks.server import Setup
from benchmarks.task import BASE
from benchmarks.workload import Workload, measure_peer, measure_server

PEERS = SPEECH_PEERS


async def measure(machine: Machine, data: Data) -> Findings:
    clips = data.read("speech")
    text = " ".join(clip.text for clip in clips)
    recording = data.make("joined", (read_audio(clip.path) for clip in clips), text)
    long = Workload("Long recordings", data.read("long"), 1, data.shortest_clip())
    joined = replace(long, name="Short clips, joined", samples=[recording])

    async with machine.serving(Setup((BASE,))) as server:
        ours = await measure_server(long, server)
        ours_joined = await measure_server(joined, server)
    async with machine.serving(FLOAT32) as server:
        exact = await measure_server(long, server, "reference")
    async with machine.idle("peers"):
        peers = {peer: await measure_peer(long, peer) for peer in PEERS}
        sequential_joined = await measure_peer(joined, FASTER_WHISPER)

    over_peer = speedup(ours, list(peers.values()))
    # The other peers were not run on this one, so it compares no speeds.
    accuracy_only = [
        run.model_copy(update={"role": "reference"}) for run in (ours_joined, sequential_joined)
    ]
    return Findings(
        runs=[ours, *peers.values(), exact, *accuracy_only],
        targets=[
            target(f"{long.name}, over the fastest peer", over_peer, "at least", 1.5, "×"),
            _errors_above(ours, exact, 0.5),
            _errors_above(ours, peers[FASTER_WHISPER], 1),
            _errors_above(ours_joined, sequential_joined, 1),
        ],
    )


def _errors_above(ours: Run, other: Run, points: float) -> Target:
    name = f"{ours.workload}, WER points above {other.program.removeprefix('Slotstream ')}"
    return target(name, ours.accuracy - other.accuracy, "at most", points)
