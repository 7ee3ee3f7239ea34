"""Photographs on BLIP with 8 streams, against transformers."""

from benchmarks.data import Data
from benchmarks.machine import Machine
from benchmarks.peers.catalogue import CORES, TRANSFORMERS
from benchmarks.results import Findings, speedup, target
from benchmarks.server import Setup
from benchmarks.task import BLIP, STREAMS
from benchmarks.workload import Workload, measure_peer_at_its_best, measure_server, trial_table

PEERS = (TRANSFORMERS,)
_TRIAL_IMAGES = min(2 * CORES, STREAMS)


async def measure(machine: Machine, data: Data) -> Findings:
    images = data.read("images")
    workload = Workload(f"Captions, {STREAMS} streams", images, STREAMS, images[0])
    async with machine.serving(Setup((BLIP,))) as server:
        ours = await measure_server(workload, server)
    async with machine.idle("peers"):
        peer, trials = await measure_peer_at_its_best(workload, TRANSFORMERS, _TRIAL_IMAGES)

    # transformers runs in float32, so it is the reference for accuracy too.
    overlap = 100 * ours.accuracy / peer.accuracy
    return Findings(
        runs=[ours, peer],
        tables=[trial_table(workload, trials)],
        targets=[
            target(
                f"{workload.name}, over transformers", speedup(ours, [peer]), "at least", 2, "×"
            ),
            target("Captions, word overlap to float32's", overlap, "at least", 98, "%"),
        ],
    )
