"""Long recordings fed to whisper-base at the pace of speech: lag, WER and how many streams fit."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace

from benchmarks.audio import RATE, Samples, cut, read_audio, to_pcm
from benchmarks.data import Data
from benchmarks.lag import TimedEvent, word_lags
from benchmarks.machine import Machine
from benchmarks.results import Findings, Table, target
from benchmarks.scoring import word_error_rate
from benchmarks.server import Server, Setup
from benchmarks.task import BASE
from slotstream import Segment, Word
from slotstream.cli.load import percentile

_MAX_LAG = 2.0
_CHUNK_SAMPLES = RATE // 10
_EXCERPT_SECONDS = 20
_FIRST_COUNT = 4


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


async def measure(machine: Machine, data: Data) -> Findings:
    recordings = data.read("long")
    speeches, file_texts = [], []
    async with machine.serving(Setup((BASE,))) as server:
        for each in recordings:
            transcript = await server.client.transcribe(
                each.path, language=each.language, word_timestamps=True, seed=0
            )
            file_texts.append(transcript.text)
            speeches.append(Speech(read_audio(each.path), each.language, transcript.words))
        heard = await speak_at_once(server, speeches)
        lag_by_count = await _try_counts(server, max(speeches, key=lambda s: len(s.samples)))

    live_errors = word_error_rate(recordings, [each.text for each in heard])
    file_errors = word_error_rate(recordings, file_texts)
    lags = [lag for each in heard for lag in each.lags]
    median, p95 = percentile(lags, 50), percentile(lags, 95)
    fit = max((count for count, lag in lag_by_count.items() if lag < _MAX_LAG), default=0)
    quality = Table(
        title="Live: the long recordings, all fed at the same time",
        columns=["Median lag, s", "p95 lag, s", "Live WER, %", "WER of the files, %"],
        rows=[[f"{median:.2f}", f"{p95:.2f}", f"{live_errors:.1f}", f"{file_errors:.1f}"]],
    )
    capacity = Table(
        title=f"Live streams that fit with a p95 lag under {_MAX_LAG:g} s: {fit}",
        columns=[f"Streams of {_EXCERPT_SECONDS} s", "p95 lag, s"],
        rows=[[str(count), f"{lag:.2f}"] for count, lag in sorted(lag_by_count.items())],
    )
    extra_errors = live_errors - file_errors
    return Findings(
        tables=[quality, capacity],
        targets=[
            target("Live, p95 lag of provisional text", p95, "under", _MAX_LAG, " s"),
            target("Live, WER points above the files'", extra_errors, "at most", 2),
        ],
    )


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


async def speak_at_once(server: Server, speeches: Sequence[Speech]) -> list[Heard]:
    async def speak(index: int, speech: Speech) -> list[TimedEvent]:
        await asyncio.sleep(index / len(speeches))  # Speakers are not in step.
        began = time.monotonic()
        chunks = _paced(speech.samples, began)
        events = server.client.transcribe_live(chunks, language=speech.language, seed=0)
        return [(time.monotonic() - began, event) async for event in events]

    streams = await asyncio.gather(*(speak(*each) for each in enumerate(speeches)))
    return [
        Heard(
            "".join(event.text for _, event in events if isinstance(event, Segment)),
            word_lags(speech.words, events),
        )
        for speech, events in zip(speeches, streams, strict=True)
    ]


async def _paced(samples: Samples, began: float) -> AsyncIterator[bytes]:
    """Like a microphone, gives each chunk when its last sample is due."""
    for start in range(0, len(samples), _CHUNK_SAMPLES):
        chunk = samples[start : start + _CHUNK_SAMPLES]
        await asyncio.sleep(began + (start + len(chunk)) / RATE - time.monotonic())
        yield to_pcm(chunk)
