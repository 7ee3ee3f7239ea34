"""Photographs on BLIP with 8 streams, against OpenVINO and transformers."""

from benchmarks.data import Data, spread
from benchmarks.machine import Machine
from benchmarks.peers.catalogue import CORES, OPENVINO_BLIP, TRANSFORMERS
from benchmarks.results import Findings, speedup, target
from benchmarks.server import Setup
from benchmarks.task import BLIP, STREAMS
from benchmarks.workload import (
    Workload,
    measure_peer,
    measure_server,
    speed_target,
    trial_table,
    try_layouts,
)

PEERS = (OPENVINO_BLIP, TRANSFORMERS)
_IMAGES = STREAMS * max(2, CORES)
_TRIAL_IMAGES = min(2 * CORES, STREAMS)


async def measure(machine: Machine, data: Data) -> Findings:
    images = spread(data.read("images"), _IMAGES)
    workload = Workload(f"Captions, {STREAMS} streams", images, STREAMS, images[0])
    async with machine.serving(Setup((BLIP,))) as server:
        ours = await measure_server(workload, server)
    async with machine.idle("peers"):
        trials = await try_layouts(workload, OPENVINO_BLIP, _TRIAL_IMAGES)
        openvino = await measure_peer(workload, OPENVINO_BLIP, trials[0].layout)
        transformers = await measure_peer(workload, TRANSFORMERS)

    peers = [openvino, transformers]
    # transformers runs in float32, so it is the reference for accuracy too.
    overlap = 100 * ours.accuracy / transformers.accuracy
    over_transformers = speedup(ours, [transformers])
    return Findings(
        runs=[ours, *peers],
        tables=[trial_table(workload, [trials])],
        targets=[
            speed_target(ours, peers, with_vnni=1.5, avx2_only=1.5),
            target(f"{workload.name}, over transformers", over_transformers, "at least", 2, "×"),
            target("Captions, word overlap to float32's", overlap, "at least", 98, "%"),
        ],
    )
