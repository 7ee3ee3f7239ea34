"""Canary's WER, word times and language detection. Nothing is timed."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from itertools import chain
from typing import TypeVar

from benchmarks.data import Data, Sample
from benchmarks.machine import Machine
from benchmarks.peers.catalogue import CORES, TRANSFORMERS_CANARY, Layout
from benchmarks.peers.process import running_peer
from benchmarks.references import reference_texts
from benchmarks.results import Findings, Table, Target, target
from benchmarks.scoring import word_error_rate
from benchmarks.server import Server, Setup
from benchmarks.task import BASE, CANARY, STREAMS, TURBO
from benchmarks.word_times import TOLERANCE, WordStarts, percent_close, start_errors
from benchmarks.workload import Send
from slotstream.cli.load import run_load

Result = TypeVar("Result")


async def measure(machine: Machine, data: Data) -> Findings:
    speech, long = data.read("speech"), data.read("long")
    english = [*speech, *long]
    async with machine.serving(Setup((CANARY,))) as server:
        texts = (await run_load(server.transcribe, english, STREAMS)).texts
        words = await _each(server.word_starts, english)
        languages, detected = await _detect(server, data.read("multilingual"))
    async with machine.serving(Setup((BASE,))) as server:
        whisper_words = await _each(server.word_starts, english)
    float32 = await reference_texts("canary-float32", speech, partial(_float32, machine), CORES)
    turbo = await reference_texts("turbo", english, partial(_turbo, machine), STREAMS)

    errors, error_targets = _errors(speech, long, texts, float32, turbo)
    times, time_targets = _times(speech, long, words, whisper_words)
    return Findings(
        tables=[errors, times, languages], targets=[*error_targets, *time_targets, detected]
    )


@asynccontextmanager
async def _float32(machine: Machine) -> AsyncIterator[Send]:
    async with (
        machine.idle("transformers' transcripts"),
        running_peer(TRANSFORMERS_CANARY, Layout(CORES), 1, None) as process,
    ):
        yield process.send


@asynccontextmanager
async def _turbo(machine: Machine) -> AsyncIterator[Send]:
    async with machine.serving(Setup((TURBO,))) as server:
        yield server.transcribe


async def _each(
    call: Callable[[Sample], Awaitable[Result]], samples: Sequence[Sample]
) -> list[Result]:
    places = asyncio.Semaphore(STREAMS)

    async def in_turn(sample: Sample) -> Result:
        async with places:
            return await call(sample)

    return await asyncio.gather(*map(in_turn, samples))


def _errors(
    speech: Sequence[Sample],
    long: Sequence[Sample],
    texts: Sequence[str],
    float32_texts: Sequence[str],
    turbo_texts: Sequence[str],
) -> tuple[Table, list[Target]]:
    count = len(speech)
    ours, float32, turbo = (
        word_error_rate(speech, each[:count]) for each in (texts, float32_texts, turbo_texts)
    )
    ours_long, turbo_long = (word_error_rate(long, each[count:]) for each in (texts, turbo_texts))
    table = Table(
        title="Canary's WER, %",
        columns=["Folder", "Files", "Canary", "Canary in transformers, float32", "Turbo"],
        rows=[
            ["speech", str(count), f"{ours:.2f}", f"{float32:.2f}", f"{turbo:.2f}"],
            ["long", str(len(long)), f"{ours_long:.2f}", "", f"{turbo_long:.2f}"],
        ],
    )
    return table, [
        target("Canary, short clips, WER points above float32", ours - float32, "at most", 0.5),
        target("Canary, short clips, WER points above turbo", ours - turbo, "under", 0),
        target("Canary, long, WER points above turbo", ours_long - turbo_long, "at most", 0),
    ]


def _times(
    speech: Sequence[Sample],
    long: Sequence[Sample],
    ours: Sequence[WordStarts],
    whisper: Sequence[WordStarts],
) -> tuple[Table, list[Target]]:
    texts = [sample.text for sample in (*speech, *long)]
    by_file = list(map(start_errors, texts, ours, whisper))
    # As in benchmarks/alignment_heads.py.
    half = len(speech) // 2
    parts = {
        "speech, first half, which chose the heads": by_file[:half],
        "speech, second half": by_file[half : len(speech)],
        "long": by_file[len(speech) :],
    }
    errors = {name: list(chain.from_iterable(files)) for name, files in parts.items() if files}
    table = Table(
        title=f"Canary's word starts within {TOLERANCE} s of whisper-base's",
        columns=["Files", "Words that both got right", "%"],
        rows=[
            [name, str(len(each)), f"{percent_close(each):.1f}"] for name, each in errors.items()
        ],
    )
    unseen = percent_close(list(chain.from_iterable(by_file[half:])))
    return table, [target("Canary, word starts near Whisper's", unseen, "at least", 90, "%")]


async def _detect(server: Server, samples: Sequence[Sample]) -> tuple[Table, Target]:
    (model,) = await server.client.list_models()
    heard = await _each(lambda sample: server.client.transcribe(sample.path, seed=0), samples)
    pairs = list(zip(samples, heard, strict=True))
    table = Table(
        title="The language that Canary detects",
        columns=["Spoken", "One of its own", "Detected", "Probability", "Warned"],
        rows=[
            [
                sample.language,
                "yes" if sample.language in model.languages else "no",
                transcript.language,
                f"{transcript.language_probability:.2f}",
                "yes" if transcript.warnings else "no",
            ]
            for sample, transcript in pairs
        ],
    )
    wrong = sum(a.language != b.language for a, b in pairs if a.language in model.languages)
    return table, target("Canary, its own languages detected wrongly", wrong, "at most", 0)
