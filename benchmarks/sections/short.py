"""Short clips on whisper-base: one, 8 and 64 streams, against every speech peer."""

from dataclasses import replace

from benchmarks.data import Data, spread
from benchmarks.machine import Machine
from benchmarks.peers.catalogue import FASTER_WHISPER, OPENVINO, SPEECH_PEERS
from benchmarks.results import Findings, Table, speedup, target
from benchmarks.server import Server, Setup
from benchmarks.task import BASE, STREAMS
from benchmarks.workload import (
    Workload,
    measure_peer,
    measure_peer_at_its_best,
    measure_server,
    trial_table,
)
from slotstream.cli.load import run_load

PEERS = SPEECH_PEERS
# Only its text matters, so it is not worth compiling.
FLOAT32 = Setup((BASE,), precision="float32", compile=False)
_CROWD = 64
_ONE_STREAM_CLIPS = 16
_REST = "Gateway, leases and gRPC"


async def measure(machine: Machine, data: Data) -> Findings:
    clips = data.read("speech")
    several = Workload(f"Short clips, {STREAMS} streams", clips, STREAMS, data.shortest_clip())
    crowd = replace(several, name=f"Short clips, {_CROWD} streams", streams=_CROWD)
    single = replace(
        several, name="Short clips, one stream", samples=spread(clips, _ONE_STREAM_CLIPS), streams=1
    )

    async with machine.serving(Setup((BASE,))) as server:
        ours = await measure_server(several, server)
        ours_crowd = await measure_server(crowd, server)
        ours_single = await measure_server(single, server)
        seconds = await _seconds_by_part(single, server)
    async with machine.serving(FLOAT32) as server:
        exact = await measure_server(several, server, "reference")
    async with machine.idle("peers"):
        best = [await measure_peer_at_its_best(several, peer, STREAMS) for peer in PEERS]
        # A lone clip has nothing to be batched with.
        peers_single = [await measure_peer(single, peer) for peer in (FASTER_WHISPER, OPENVINO)]

    peers = [run for run, _ in best]
    faster_whisper = [run for run in peers if run.program.startswith(FASTER_WHISPER.name)]
    shares = {part: 100 * each / sum(seconds.values()) for part, each in seconds.items()}
    parts = Table(
        title="Where the time of a short clip goes, with one stream",
        columns=["Part", "ms a clip", "%"],
        rows=[[part, f"{1000 * seconds[part]:.0f}", f"{shares[part]:.1f}"] for part in seconds],
    )
    over_peer, over_ct2 = speedup(ours, peers), speedup(ours, faster_whisper)
    single_over_peer = speedup(ours_single, peers_single)
    crowd_share = 100 * ours_crowd.throughput / ours.throughput
    extra_errors = ours.accuracy - exact.accuracy
    return Findings(
        runs=[ours, *peers, exact, ours_single, *peers_single, ours_crowd],
        tables=[parts, trial_table(several, [trial for _, trials in best for trial in trials])],
        targets=[
            target(f"{several.name}, over the fastest peer", over_peer, "at least", 2, "×"),
            target(f"{several.name}, over faster-whisper", over_ct2, "at least", 2.2, "×"),
            target(f"{single.name}, over the fastest peer", single_over_peer, "at least", 1.6, "×"),
            target(
                f"Throughput of {_CROWD} streams to {STREAMS}", crowd_share, "at least", 90, "%"
            ),
            target("Short clips, WER points above float32", extra_errors, "at most", 0.5),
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
