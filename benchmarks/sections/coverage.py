"""Sentences that are easy to skip: how many are written, and how many are lost without a word."""

import re
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace

import numpy as np

from benchmarks import conditions
from benchmarks.audio import RATE, read_audio, silence
from benchmarks.data import Data, Sample
from benchmarks.machine import Machine
from benchmarks.mixtures import KINDS, Mixture, mixtures
from benchmarks.peers.catalogue import faster_whisper
from benchmarks.peers.install import ROOT
from benchmarks.peers.process import running_peer
from benchmarks.results import Findings, Table, Target, target
from benchmarks.scoring import word_error_rate
from benchmarks.server import Server, Setup
from benchmarks.task import BASE, STREAMS
from slotstream import Transcript
from slotstream.cli.load import Reply, run_load

PEERS = (faster_whisper(BASE),)
_SENTENCES = 200
_ROUNDS = 3
_TIMES = re.compile(r"from ([\d.]+) to ([\d.]+) s")


async def measure(machine: Machine, data: Data) -> Findings:
    clips = replace(data, limit=None).read("speech")
    mixed = list(mixtures(data, clips, data.limit * len(KINDS) if data.limit else _SENTENCES, 0))
    recordings = [mixture.recording for mixture in mixed]
    async with machine.serving(Setup((BASE,))) as server:
        ours = await _transcribe(server, recordings)
        invented = [each.text for each in await _transcribe(server, _without_speech(data))]
        clean = await _transcribe(server, data.read("speech"))
    async with machine.idle("peers"):
        peer = PEERS[0]
        layout = peer.unbatched().layouts[-1]
        async with running_peer(peer, layout, 1, None) as process:
            theirs = (await run_load(process.send, recordings, layout.workers)).texts

    counts = _count(mixed, [t.text for t in ours], [t.warnings for t in ours])
    peers = _count(mixed, theirs, [[]] * len(theirs))
    rows = [
        [kind, *(str(n[kind, what]) for n, what in cells)]
        for kind in (*KINDS, "all")
        for cells in [
            [(counts, "all"), *((n, w) for n in (counts, peers) for w in ("written", "lost"))]
        ]
    ]
    columns = ["Written", "Lost without a warning"]
    tables = [
        Table(
            title="Known sentences inside longer recordings, on whisper-base",
            columns=[
                "The sentence is",
                "Sentences",
                *columns,
                *(f"{c}, {peer.name}" for c in columns),
            ],
            rows=rows,
        )
    ]
    warned = 100 * sum(bool(each.warnings) for each in clean) / len(clean)
    targets = [
        target(
            "Sentences written", 100 * counts["all", "written"] / len(mixed), "at least", 95, "%"
        ),
        target(
            "Lost without a warning", 100 * counts["all", "lost"] / len(mixed), "at most", 1, "%"
        ),
        target("Recordings without speech that got text", sum(map(bool, invented)), "at most", 0),
        target("Clean clips with a warning", warned, "at most", 2, "%"),
    ]
    if data.other_checkout:
        table, costs = await _cost(machine, data)
        tables, targets = [*tables, table], targets + costs
    return Findings(tables=tables, targets=targets)


async def _transcribe(server: Server, samples: Sequence[Sample]) -> list[Transcript]:
    done: dict[Sample, Transcript] = {}

    async def send(sample: Sample) -> Reply:
        call = server.client.transcribe
        done[sample] = await call(sample.path, language=sample.language, prompt=sample.prompt)
        return Reply(done[sample].text, None)

    await run_load(send, samples, STREAMS)
    return [done[sample] for sample in samples]


def _count(
    mixed: Sequence[Mixture], texts: Sequence[str], warnings: Sequence[Sequence[str]]
) -> Counter[tuple[str, str]]:
    """A warning counts only if its times cover half of the sentence."""
    counts: Counter[tuple[str, str]] = Counter()
    for mixture, text, its in zip(mixed, texts, warnings, strict=True):
        told = [(float(start), float(end)) for start, end in _TIMES.findall(" ".join(its))]
        unwritten = mixture.unwritten(text)
        lost = any(
            sum(max(0.0, min(end, b) - max(start, a)) for a, b in told) < (end - start) / 2
            for start, end in unwritten
        )
        for kind in mixture.kind, "all":
            counts.update(
                {(kind, "all"): 1, (kind, "written"): not unwritten, (kind, "lost"): lost}
            )
    return counts


def _without_speech(data: Data) -> list[Sample]:
    white = np.random.default_rng(0).normal(0, 1, 40 * RATE)
    rumble = np.convolve(white, np.full(50, 50**-0.5), "same")
    hum = np.sin(2 * np.pi * 50 * np.arange(len(white)) / RATE)
    sounds = [sound * level for sound in (white, rumble, hum) for level in (0.002, 0.03, 0.2)]
    if (path := data.root / "formats/music.opus").exists():
        sounds += [read_audio(path) * level for level in (1, 0.05)]
    blocks = [silence(40), *(np.asarray(sound, np.float32) for sound in sounds)]
    return [
        replace(data.make(f"no-speech-{i}", [b], ""), language="") for i, b in enumerate(blocks)
    ]


async def _cost(machine: Machine, data: Data) -> tuple[Table, list[Target]]:
    """Both checkouts are warm and take turns, so that the machine's moods meet them alike."""
    assert data.other_checkout
    detected = [replace(clip, language="") for clip in data.read("speech")]
    workloads = {
        "Short clips": data.read("speech"),
        "Short clips, language detected": detected,
        "Long recordings": data.read("long"),
    }
    checkouts = ROOT, data.other_checkout
    seconds: Counter[tuple[str, int]] = Counter()
    errors: dict[tuple[str, int], float] = {}
    async with machine.idle("two servers"), AsyncExitStack() as stack:
        logs = (machine.logs / f"coverage-{number}.log" for number in range(2))
        servers = [Server(Setup((BASE,)), *each) for each in zip(logs, checkouts, strict=True)]
        for server in servers:
            stack.push_async_callback(server.stop)
            await server.start()
            await server.wait_until_compiled()
        for turn in range(_ROUNDS):
            for name, samples in workloads.items():
                for number in (0, 1) if turn % 2 else (1, 0):
                    began = time.monotonic()
                    texts = [each.text for each in await _transcribe(servers[number], samples)]
                    seconds[name, number] += round(1000 * (time.monotonic() - began))
                    references = [replace(sample, language="en") for sample in samples]
                    errors[name, number] = word_error_rate(references, texts)
    other = conditions.commit(data.other_checkout)
    speeds = {name: 100 * seconds[name, 1] / seconds[name, 0] for name in workloads}
    table = Table(
        title=f"Clean speech, against {other}",
        columns=["Workload", "Throughput, %", "WER, %", f"WER of {other}, %"],
        rows=[[n, f"{speeds[n]:.1f}", *(f"{errors[n, i]:.2f}" for i in (0, 1))] for n in workloads],
    )
    targets = [
        target(f"{n}, throughput to {other}", speeds[n], "at least", 97, "%") for n in speeds
    ]
    return table, targets + [
        target(f"{n}, WER points above {other}", errors[n, 0] - errors[n, 1], "at most", 0)
        for n in workloads
    ]
