"""Short clips on whisper-base: one, 8 and 64 streams, against every speech peer."""

from dataclasses import replace

from benchmarks.data import Data, spread
from benchmarks.machine import Machine
from benchmarks.peers.catalogue import faster_whisper, openvino_genai
from benchmarks.results import Findings, Table, target
from benchmarks.server import Server, Setup
from benchmarks.task import BASE, STREAMS
from benchmarks.workload import (
    Workload,
    measure_peer,
    measure_server,
    speed_target,
    trial_table,
    try_layouts,
)
from slotstream.cli.load import run_load

PEERS = (faster_whisper(BASE), openvino_genai(BASE))
_CROWD = 64
_ONE_STREAM_CLIPS = 16
_REST = "Gateway, leases and gRPC"


def workload(data: Data) -> Workload:
    name = f"Short clips, {STREAMS} streams"
    return Workload(name, data.read("speech"), STREAMS, data.shortest_clip())


async def measure(machine: Machine, data: Data) -> Findings:
    several = workload(data)
    clips = several.samples
    crowd = replace(several, name=f"Short clips, {_CROWD} streams", streams=_CROWD)
    single = replace(
        several, name="Short clips, one stream", samples=spread(clips, _ONE_STREAM_CLIPS), streams=1
    )

    async with machine.serving(Setup((BASE,))) as server:
        ours = await measure_server(several, server)
        ours_crowd = await measure_server(crowd, server)
        ours_single = await measure_server(single, server)
        seconds = await _seconds_by_part(single, server)
    async with machine.idle("peers"):
        trials = [await try_layouts(several, peer, STREAMS) for peer in PEERS]
        peers = [await measure_peer(several, best.peer, best.layout) for best, *_ in trials]
        peers_single = [await measure_peer(single, peer) for peer in PEERS]

    shares = {part: 100 * each / sum(seconds.values()) for part, each in seconds.items()}
    parts = Table(
        title="Where the time of a short clip goes, with one stream",
        columns=["Part", "ms a clip", "%"],
        rows=[[part, f"{1000 * seconds[part]:.0f}", f"{shares[part]:.1f}"] for part in seconds],
    )
    crowd_share = 100 * ours_crowd.throughput / ours.throughput
    return Findings(
        runs=[ours, *peers, ours_single, *peers_single, ours_crowd],
        tables=[parts, trial_table(several, trials)],
        targets=[
            speed_target(ours, peers, with_vnni=2.5, avx2_only=4),
            speed_target(ours_single, peers_single, with_vnni=2, avx2_only=2.5),
            target(
                f"Throughput of {_CROWD} streams to {STREAMS}", crowd_share, "at least", 90, "%"
            ),
            target(f"{_REST}, share of a request", shares[_REST], "under", 10, "%"),
        ],
    )


async def _seconds_by_part(single: Workload, server: Server) -> dict[str, float]:
    """For each request: whatever the encoder and the decoder were not busy for is the rest."""
    before = await server.replica()
    load = await run_load(server.transcribe, single.samples, streams=1)
    after = await server.replica()
    encoder = after.encoder.busy_seconds - before.encoder.busy_seconds
    decoder = after.decoder.busy_seconds - before.decoder.busy_seconds
    totals = {
        "Encoder": encoder,
        "Decoder": decoder,
        _REST: sum(load.latencies) - encoder - decoder,
    }
    return {part: total / len(single.samples) for part, total in totals.items()}
