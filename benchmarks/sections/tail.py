"""The cached tail against full windows, by model size and kind of audio. Nothing is timed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import partial

from benchmarks.audio import Samples, cut, read_audio, with_noise, with_peak
from benchmarks.data import Data, Sample, spread
from benchmarks.machine import Machine
from benchmarks.results import Findings, Table, target
from benchmarks.scoring import count_errors, difference_interval, error_rate, plain_words
from benchmarks.server import Server, Setup, short_name
from benchmarks.task import BASE, SMALL, STREAMS, TURBO
from slotstream import Transcript
from slotstream.cli.load import Reply, percentile, run_load

_MODELS = (SMALL, BASE, TURBO)  # The first one's word times cut out the single words.
_ENGLISH, _OTHER, _ONE_WORD = "English", "Other languages", "One word"
_NOISY, _QUIET = "White noise at 10 dB SNR", "Quiet, peak at -40 dB"
_ALL_ENGLISH = "All English together"
_CLOSE_SECONDS = 0.1


@dataclass(frozen=True)
class _Outcome:
    samples: Sequence[Sample]
    transcripts: Sequence[Transcript]
    # Windows that were encoded in full; with the tail on, those that it could not be used for.
    full_passes: int

    def __add__(self, other: "_Outcome") -> "_Outcome":
        return _Outcome(
            [*self.samples, *other.samples],
            [*self.transcripts, *other.transcripts],
            self.full_passes + other.full_passes,
        )


_Outcomes = dict[tuple[str, str], _Outcome]  # by model and kind of audio


async def measure(machine: Machine, data: Data) -> Findings:
    kinds = _kinds_of_audio(data)
    full: _Outcomes = {}
    tail: _Outcomes = {}
    for model in _MODELS:
        for cached_tail, outcomes in ((False, full), (True, tail)):
            # A slow window on a busy machine is not a hung one.
            setup = Setup((model,), compile=False, cached_tail=cached_tail, hang_seconds=300)
            async with machine.serving(setup) as server:
                outcomes |= await _transcribe_all(server, kinds)
                if _ONE_WORD not in kinds:
                    kinds[_ONE_WORD] = _single_words(data, outcomes[model, _ENGLISH])
                    outcomes |= await _transcribe_all(server, {_ONE_WORD: kinds[_ONE_WORD]})
    return _findings(list(kinds), full, tail)


def _findings(kinds: list[str], full: _Outcomes, tail: _Outcomes) -> Findings:
    error_rows, other_rows, targets = [], [], []
    for model in _MODELS:
        name = short_name(model)
        for outcomes in (full, tail):
            english = [outcomes[model, kind] for kind in kinds if kind != _OTHER]
            outcomes[model, _ALL_ENGLISH] = sum(english[1:], english[0])
        for kind in [*kinds, _ALL_ENGLISH]:
            difference, cells = _compare_errors(full[model, kind], tail[model, kind])
            error_rows.append([name, kind, *cells])
        targets.append(
            target(f"Cached tail on {name}, WER points added", difference, "at most", 0.5)
        )
        languages = [_right_languages(each[model, _OTHER]) for each in (full, tail)]
        times = _compare_word_times(full[model, _ENGLISH], tail[model, _ENGLISH])
        other_rows.append([name, *languages, *times])

    errors = Table(
        title="Errors with full windows and with the cached tail: WER, or CER for other languages",
        columns=[
            *("Model", "Audio", "Clips", "Full, %", "Tail, %", "Difference (95% interval)"),
            "Encoded in full all the same",
        ],
        rows=error_rows,
    )
    others = Table(
        title="Language detection, and how far the cached tail moves word times",
        columns=[
            *("Model", "Languages right, full", "Languages right, tail", "Words compared"),
            *(f"Within {_CLOSE_SECONDS} s, %", "p95 shift, s"),
        ],
        rows=other_rows,
    )
    return Findings(tables=[errors, others], targets=targets)


def _kinds_of_audio(data: Data) -> dict[str, list[Sample]]:
    def altered(
        name: str, clips: list[Sample], alter: Callable[[Samples], Samples]
    ) -> list[Sample]:
        return [
            data.make(f"{name}-{index}", [alter(read_audio(clip.path))], clip.text)
            for index, clip in enumerate(clips)
        ]

    clips, count = data.read("speech"), data.tail_clips
    # Each kind starts at another clip, so that together they cover more speech.
    noisy, quiet = spread(clips[1:] or clips, count // 2), spread(clips[2:] or clips, count // 3)
    return {
        _ENGLISH: spread(clips, count),
        _OTHER: data.read("multilingual"),
        _NOISY: altered("noisy", noisy, partial(with_noise, snr_decibels=10)),
        _QUIET: altered("quiet", quiet, partial(with_peak, decibels=-40)),
    }


def _single_words(data: Data, english: _Outcome) -> list[Sample]:
    """Cuts out each clip's longest word of those that were heard right, by the word's times."""
    words = []
    for index, (clip, heard) in enumerate(zip(english.samples, english.transcripts, strict=True)):
        said = [[word] for word in plain_words(clip.text)]
        if right := [word for word in heard.words if plain_words(word.word) in said]:
            word = max(right, key=lambda each: len(each.word))
            # Whisper's word times are a little early, and a word without its end is another word.
            samples = cut(read_audio(clip.path), word.start + 0.05, word.end + 0.2)
            words.append(data.make(f"word-{index}", [samples], word.word))
    return words


async def _transcribe_all(server: Server, kinds: dict[str, list[Sample]]) -> _Outcomes:
    (model,) = server.setup.models
    outcomes = {}
    for kind, samples in kinds.items():
        # Turbo's full windows are slow.
        taken = samples[:: 2 if kind == _OTHER else 4] if model == TURBO else samples
        outcomes[model, kind] = await _transcribe(server, model, taken, word_times=kind == _ENGLISH)
    return outcomes


async def _transcribe(
    server: Server, model: str, samples: Sequence[Sample], word_times: bool
) -> _Outcome:
    transcripts = {}

    async def send(sample: Sample) -> Reply:
        transcripts[sample] = await server.client.transcribe(
            sample.path,
            model=short_name(model),
            language="en" if sample.language == "en" else None,
            word_timestamps=word_times,
            seed=0,
        )
        return Reply(transcripts[sample].text, None)

    before = (await server.replica(model)).encoder
    await run_load(send, samples, STREAMS)
    after = (await server.replica(model)).encoder
    full_passes = (after.windows - after.tail_windows) - (before.windows - before.tail_windows)
    return _Outcome(samples, [transcripts[sample] for sample in samples], full_passes)


def _compare_errors(full: _Outcome, tail: _Outcome) -> tuple[float, list[str]]:
    baseline, errors = (
        count_errors(each.samples, [transcript.text for transcript in each.transcripts])
        for each in (full, tail)
    )
    difference = error_rate(errors) - error_rate(baseline)
    low, high = difference_interval(errors, baseline)
    return difference, [
        str(len(full.samples)),
        f"{error_rate(baseline):.1f}",
        f"{error_rate(errors):.1f}",
        f"{difference:+.1f} ({low:+.1f} to {high:+.1f})",
        str(tail.full_passes),
    ]


def _right_languages(outcome: _Outcome) -> str:
    pairs = zip(outcome.samples, outcome.transcripts, strict=True)
    right = sum(sample.language == transcript.language for sample, transcript in pairs)
    return f"{right} of {len(outcome.samples)}"


def _compare_word_times(full: _Outcome, tail: _Outcome) -> list[str]:
    """Over the words that both heard alike. A word's shift is that of its start or end."""
    shifts = []
    for one, other in zip(full.transcripts, tail.transcripts, strict=True):
        ones, others = one.words, other.words
        texts = [[tuple(plain_words(word.word)) for word in each] for each in (ones, others)]
        for first, second, size in SequenceMatcher(None, texts[0], texts[1]).get_matching_blocks():
            for a, b in zip(ones[first:][:size], others[second:][:size], strict=True):
                shifts.append(round(max(abs(a.start - b.start), abs(a.end - b.end)), 3))
    close = 100 * sum(shift <= _CLOSE_SECONDS for shift in shifts) / len(shifts)
    return [str(len(shifts)), f"{close:.1f}", f"{percentile(shifts, 95):.2f}"]
