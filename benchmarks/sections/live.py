"""whisper-base at the pace of speech: lag, WER, the wait for final text, and streams that fit."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks import conditions, turns
from benchmarks.audio import RATE, Samples, cut, read_audio
from benchmarks.data import Data, Sample, spread
from benchmarks.lag import TimedEvent, paced, word_lags
from benchmarks.machine import Machine
from benchmarks.peers.process import running_peer
from benchmarks.results import Findings, Table, target
from benchmarks.scoring import word_error_rate
from benchmarks.sections import short
from benchmarks.server import Server, Setup
from benchmarks.task import BASE
from slotstream import Retract, Segment, Word
from slotstream.cli.load import percentile

PEERS = short.PEERS
_SETUP = Setup((BASE,))
_MAX_LAG = 2.0
_EXCERPT_SECONDS = 20
_FIRST_COUNT = 4
_UTTERANCES, _UTTERANCE_SECONDS = 20, 8


@dataclass(frozen=True)
class Speech:
    samples: Samples
    language: str
    words: Sequence[Word]

    def excerpt(self, start: float, end: float) -> "Speech":
        words = [
            replace(word, start=word.start - start, end=word.end - start)
            for word in self.words
            if start <= word.start and word.end <= end
        ]
        return Speech(cut(self.samples, start, end), self.language, words)


@dataclass(frozen=True)
class Heard:
    text: str
    lags: list[float]
    retractions: int


async def measure(machine: Machine, data: Data) -> Findings:
    recordings = data.read("long")
    speeches, file_texts = [], []
    async with machine.serving(_SETUP) as server:
        for each in recordings:
            transcript = await server.client.transcribe(
                each.path, language=each.language, word_timestamps=True, seed=0
            )
            file_texts.append(transcript.text)
            speeches.append(Speech(read_audio(each.path), each.language, transcript.words))
        provisional = await speak_at_once(server, speeches)
        committed = await speak_at_once(server, speeches, committed_text=True)
    parts = [
        _quality(recordings, file_texts, provisional, committed),
        await _final_text(machine, data),
        await _capacity(machine, data.other_checkout, max(speeches, key=lambda s: len(s.samples))),
    ]
    return Findings(
        tables=[table for part in parts for table in part.tables],
        targets=[each for part in parts for each in part.targets],
    )


def _quality(
    recordings: list[Sample], files: list[str], provisional: list[Heard], committed: list[Heard]
) -> Findings:
    file_errors = word_error_rate(recordings, files)
    rows, targets = [], []
    for name, heard in ("Provisional", provisional), ("Committed", committed):
        errors = word_error_rate(recordings, [each.text for each in heard])
        lags = [lag for each in heard for lag in each.lags]
        median, p95 = percentile(lags, 50), percentile(lags, 95)
        retractions = sum(each.retractions for each in heard)
        rows.append([name, f"{median:.2f}", f"{p95:.2f}", str(retractions), f"{errors:.1f}"])
        above = f"{name} text, WER points above the files'"
        if heard is committed:
            targets += [
                target("Committed text, median lag", median, "under", 1.5, " s"),
                target("Committed text, retractions", retractions, "at most", 0),
                target(above, errors - file_errors, "at most", 1.5),
            ]
        else:
            targets += [
                target("Provisional text, p95 lag", p95, "under", _MAX_LAG, " s"),
                target(above, errors - file_errors, "at most", 2),
            ]
    table = Table(
        title=f"The long recordings, fed together. As files their WER is {file_errors:.1f}%",
        columns=["Text", "Median lag, s", "p95 lag, s", "Retractions", "WER, %"],
        rows=rows,
    )
    return Findings(tables=[table], targets=targets)


async def _final_text(machine: Machine, data: Data) -> Findings:
    brief = [clip for clip in data.read("speech") if clip.seconds <= _UTTERANCE_SECONDS]
    clips = spread(brief or [data.shortest_clip()], _UTTERANCES)
    async with machine.serving(_SETUP) as server:
        ours = {
            "Slotstream, from a commit": [await turns.after_commit(server, c) for c in clips],
            "Slotstream, from a pause's end": [await turns.after_pause(server, c) for c in clips],
        }
    theirs = {}
    async with machine.idle("peers"):
        for peer in PEERS:
            async with running_peer(peer, peer.layouts[0], 1, data.shortest_clip()) as process:
                theirs[peer.name] = [await turns.of_peer(process, clip) for clip in clips]

    fastest = [min(wait.seconds for wait in each) for each in zip(*theirs.values(), strict=True)]
    rows, targets = [], []
    for name, waits in (ours | theirs).items():
        seconds = [wait.seconds for wait in waits]
        share = percentile([a / b for a, b in zip(seconds, fastest, strict=True)], 95)
        errors = word_error_rate(clips, [wait.text for wait in waits])
        figures = percentile(seconds, 50), percentile(seconds, 95), share
        rows.append([name, *(f"{figure:.2f}" for figure in figures), f"{errors:.1f}"])
        if name in ours:
            targets.append(target(f"{name}, to the fastest peer", share, "at most", 0.5, "×"))
    table = Table(
        title=f"The wait for the final text of {len(clips)} utterances",
        columns=["Program", "Median, s", "p95, s", "To the fastest peer, p95", "WER, %"],
        rows=rows,
    )
    return Findings(tables=[table], targets=targets)


async def _capacity(machine: Machine, other: Path | None, speech: Speech) -> Findings:
    async with machine.serving(_SETUP) as server:
        tried = [(conditions.commit(), await _try_counts(server, speech))]
    if other:
        async with machine.idle("the other checkout"):
            server = Server(_SETUP, machine.logs / "live-other.log", other)
            try:
                await server.start()
                await server.wait_until_compiled()
                tried.append((conditions.commit(other), await _try_counts(server, speech)))
            finally:
                await server.stop()
    fits = [max((n for n, lag in lags.items() if lag < _MAX_LAG), default=0) for _, lags in tried]
    table = Table(
        title=f"Live streams that fit with a p95 lag under {_MAX_LAG:g} s",
        columns=["Commit", "Streams", "p95 lag at each number tried, s"],
        rows=[
            [commit, str(fit), ", ".join(f"{n}: {lag:.2f}" for n, lag in sorted(lags.items()))]
            for (commit, lags), fit in zip(tried, fits, strict=True)
        ],
    )
    targets = [
        target(f"Live streams, to {commit}'s", fits[0] / max(fit, 1), "at least", 2, "×")
        for (commit, _), fit in zip(tried[1:], fits[1:], strict=True)
    ]
    return Findings(tables=[table], targets=targets)


async def _try_counts(server: Server, speech: Speech) -> dict[int, float]:
    """The p95 lag by number of streams: doubles the number until it is too many, then bisects."""
    spare = max(0, len(speech.samples) / RATE - _EXCERPT_SECONDS)
    lag_by_count: dict[int, float] = {}
    fits, too_many, count = 0, 0, _FIRST_COUNT
    while count > fits:
        starts = [spare * index / count for index in range(count)]
        excerpts = [speech.excerpt(start, start + _EXCERPT_SECONDS) for start in starts]
        heard = await speak_at_once(server, excerpts)
        lag_by_count[count] = percentile([lag for each in heard for lag in each.lags], 95)
        if lag_by_count[count] < _MAX_LAG:
            fits = count
        else:
            too_many = count
        count = (fits + too_many) // 2 if too_many else 2 * fits
    return lag_by_count


async def speak_at_once(
    server: Server, speeches: Sequence[Speech], committed_text: bool = False
) -> list[Heard]:
    async def speak(index: int, speech: Speech) -> list[TimedEvent]:
        await asyncio.sleep(index / len(speeches))  # Speakers are not in step.
        began = time.monotonic()
        events = server.client.transcribe_live(
            paced(speech.samples, began),
            language=speech.language,
            seed=0,
            committed_text=committed_text,
        )
        return [(time.monotonic() - began, event) async for event in events]

    streams = await asyncio.gather(*(speak(*each) for each in enumerate(speeches)))
    return [
        Heard(
            "".join(event.text for _, event in events if isinstance(event, Segment)),
            word_lags(speech.words, events),
            sum(isinstance(event, Retract) for _, event in events),
        )
        for speech, events in zip(speeches, streams, strict=True)
    ]
