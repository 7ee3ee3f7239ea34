"""Measures Slotstream and its peers on the same files, in the same way."""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from benchmarks.conditions import AVX2_ONLY, processor_kind
from benchmarks.data import Sample, spread
from benchmarks.peers.catalogue import Layout, Peer
from benchmarks.peers.process import running_peer
from benchmarks.results import Role, Run, Table, Target, speedup, target
from benchmarks.scoring import word_error_rate, word_overlap
from benchmarks.server import Server
from benchmarks.usage import with_peak_memory
from slotstream.cli.load import Load, Reply, percentile, run_load

Send = Callable[[Sample], Awaitable[Reply]]


@dataclass(frozen=True)
class Workload:
    name: str
    samples: Sequence[Sample]
    streams: int
    # A quick request that each program answers before the clock starts.
    warm_up: Sample

    @property
    def is_speech(self) -> bool:
        return self.warm_up.seconds > 0

    def throughput(self, load: Load) -> float:
        done = sum(sample.seconds if self.is_speech else 1 for sample in self.samples)
        return done / load.seconds


@dataclass(frozen=True)
class Trial:
    """One of a peer's layouts, on a few of the files."""

    peer: Peer
    layout: Layout
    throughput: float


async def measure_server(workload: Workload, server: Server, role: Role = "ours") -> Run:
    send = server.transcribe if workload.is_speech else server.caption
    await send(workload.warm_up)
    replica = await server.replica()
    tail = ", cached tail" if replica.encoder.cached_tail else ""
    layout = f"{replica.cache.precision}, {replica.decoder.kernels}, {replica.decoder.mode}{tail}"
    program = "Slotstream" if role == "ours" else f"Slotstream {server.setup.precision}"
    return await _measure(workload, send, server.pid, program, role, layout)


async def measure_peer(workload: Workload, peer: Peer, layout: Layout | None = None) -> Run:
    """By default in its first layout: for speech one worker, all that one stream can use."""
    layout = layout or peer.layouts[0]
    async with running_peer(peer, layout, _batch(workload, layout), workload.warm_up) as process:
        return await _measure(workload, process.send, process.pid, peer.name, "peer", str(layout))


async def try_layouts(workload: Workload, peer: Peer, files: int, warm: bool = True) -> list[Trial]:
    """Times each of the peer's layouts on a few of the files. The fastest comes first."""
    few = replace(workload, samples=spread(workload.samples, files))
    warm_up = few.warm_up if warm else None
    trials = []
    for layout in peer.layouts:
        # With so few files, a long one at the end would leave the other workers idle.
        longest_first = sorted(few.samples, key=lambda sample: -sample.seconds)
        samples = few.samples if layout.batched else longest_first
        async with running_peer(peer, layout, _batch(few, layout), warm_up) as process:
            load = await run_load(process.send, samples, few.streams)
        trials.append(Trial(peer, layout, few.throughput(load)))
    return sorted(trials, key=lambda trial: -trial.throughput)


def trial_table(workload: Workload, trials: Sequence[Sequence[Trial]]) -> Table:
    return Table(
        title=f"{workload.name}: the peers' layouts, tried on a few of the files",
        columns=["Peer", "Layout", "Audio s/s" if workload.is_speech else "Images/s"],
        rows=[
            [each.peer.name, str(each.layout), f"{each.throughput:.3g}"]
            for of_peer in trials
            for each in of_peer
        ],
    )


def speed_target(ours: Run, peers: Sequence[Run], with_vnni: float, avx2_only: float) -> Target:
    """The peers gain more than we do from 32-bit int8 sums, which AMX and Arm have too."""
    kind = processor_kind()
    name = f"{ours.workload}, over the fastest peer ({kind})"
    bound = avx2_only if kind == AVX2_ONLY else with_vnni
    return target(name, speedup(ours, peers), "at least", bound, "×")


def _batch(workload: Workload, layout: Layout) -> int:
    """The workers share the waiting requests evenly."""
    in_flight = min(workload.streams, len(workload.samples))
    return math.ceil(in_flight / layout.workers) if layout.batched else 1


async def _measure(
    workload: Workload, send: Send, pid: int, program: str, role: Role, layout: str
) -> Run:
    load, memory = await with_peak_memory(pid, run_load(send, workload.samples, workload.streams))
    score = word_error_rate if workload.is_speech else word_overlap
    return Run(
        workload=workload.name,
        program=program,
        role=role,
        layout=layout,
        files=len(workload.samples),
        unit="audio s/s" if workload.is_speech else "images/s",
        throughput=workload.throughput(load),
        first_token_median=percentile(load.first_token_waits, 50),
        latency_p95=percentile(load.latencies, 95),
        memory_bytes=memory,
        accuracy=score(workload.samples, load.texts),
    )
