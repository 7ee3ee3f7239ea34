"""whisper-large-v3-turbo: short clips with 8 streams, and a long recording, against the peers."""

from benchmarks.data import Data, spread
from benchmarks.machine import Machine
from benchmarks.peers.catalogue import CORES, faster_whisper, openvino_genai
from benchmarks.results import Findings, Run
from benchmarks.server import Setup
from benchmarks.task import STREAMS, TURBO
from benchmarks.workload import (
    Trial,
    Workload,
    measure_peer,
    measure_server,
    speed_target,
    trial_table,
    try_layouts,
)

PEERS = (faster_whisper(TURBO), openvino_genai(TURBO))
# A peer spends over ten core-seconds on a window, so every program gets few of them: one clip for
# each stream on two cores, and more where there are more cores.
_CLIPS = STREAMS * max(1, CORES // 2)
# A peer that is this close to the fastest in the trials might yet beat it on all the clips.
_CONTENDING = 0.85


def workloads(data: Data) -> tuple[Workload, Workload]:
    clips, warm_up = spread(data.read("speech"), _CLIPS), data.shortest_clip()
    recording = min(data.read("long"), key=lambda each: each.seconds)
    return (
        Workload(f"Turbo, short clips, {STREAMS} streams", clips, STREAMS, warm_up),
        Workload("Turbo, a long recording", [recording], 1, warm_up),
    )


async def measure(machine: Machine, data: Data) -> Findings:
    short, long = workloads(data)
    async with machine.serving(Setup((TURBO,))) as server:
        ours_short, ours_long = [await measure_server(each, server) for each in (short, long)]
    async with machine.idle("peers"):
        peers_short, trials = await race_peers(short)
        peers_long = [await measure_peer(long, peer) for peer in PEERS]
    return Findings(
        runs=[ours_short, *peers_short, ours_long, *peers_long],
        tables=[trial_table(short, trials)],
        targets=[
            speed_target(ours_short, peers_short, with_vnni=4, avx2_only=5),
            speed_target(ours_long, peers_long, with_vnni=1.5, avx2_only=2),
        ],
    )


async def race_peers(short: Workload) -> tuple[list[Run], list[list[Trial]]]:
    """Measures each peer that may be the fastest, in its best layout."""
    # The encoder is nearly all of a window here, and batching does not make it faster.
    trials = [
        await try_layouts(short, peer.unbatched(), min(CORES, STREAMS), warm=False)
        for peer in PEERS
    ]
    best = [each[0] for each in trials]
    least = _CONTENDING * max(trial.throughput for trial in best)
    runs = [
        await measure_peer(short, trial.peer, trial.layout)
        for trial in best
        if trial.throughput >= least
    ]
    return runs, trials
