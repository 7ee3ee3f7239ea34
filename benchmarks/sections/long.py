"""Long recordings on whisper-base, one at a time: the speed on full windows."""

from benchmarks.data import Data
from benchmarks.machine import Machine
from benchmarks.peers.catalogue import Layout, faster_whisper, openvino_genai
from benchmarks.results import Findings, errors_above
from benchmarks.server import Setup
from benchmarks.task import BASE
from benchmarks.workload import Workload, measure_peer, measure_server, speed_target

PEERS = (faster_whisper(BASE), openvino_genai(BASE))


def workload(data: Data) -> Workload:
    return Workload("Long recordings", data.read("long"), 1, data.shortest_clip())


async def measure(machine: Machine, data: Data) -> Findings:
    long = workload(data)
    async with machine.serving(Setup((BASE,))) as server:
        ours = await measure_server(long, server)
    async with machine.idle("peers"):
        peers = [await measure_peer(long, peer) for peer in PEERS]
        peers.append(await measure_peer(long, PEERS[0], Layout(1, batched=True)))
    return Findings(
        runs=[ours, *peers],
        targets=[
            speed_target(ours, peers, with_vnni=1.8, avx2_only=2.5),
            errors_above(ours, peers[0], 1),
        ],
    )
