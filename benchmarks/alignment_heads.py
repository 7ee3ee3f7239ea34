"""Finds Canary's alignment heads and time-map heads, by comparing word starts with Whisper's.

The first half of speech/ chooses them, and the second half judges them.
"""

import argparse
import asyncio
import itertools
import statistics
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.audio import read_audio
from benchmarks.data import Data, Sample
from benchmarks.rig import Rig
from benchmarks.server import Server, Setup
from benchmarks.task import BASE, CANARY
from benchmarks.word_times import TOLERANCE, WordStarts, percent_close, shared_words
from decoder_svc.alignment import Attended, align
from decoder_svc.rows import PrefillChunk
from decoder_svc.step import extend
from encoder_svc.models.canary import CanaryEncoder
from model_runtime.families.canary import CanarySpec
from slotstream.gateway.families.canary import keeping_spaces
from slotstream.gateway.speech.segments import TimedWord, group_words, tighten, time_words
from slotstream.gateway.speech.vad import SileroVad, Span, speech_spans

Heads = tuple[tuple[int, int], ...]  # (layer, head)
_MOST_HEADS = 4
_CANDIDATES = 12  # The best single heads, of which sets are tried.


@dataclass(frozen=True)
class Clip:
    encoder: Tensor  # [layers, heads, positions, positions], the self-attention
    decoder: Tensor  # [layers, heads, tokens + 1, positions], the cross-attention
    words: Sequence[TimedWord]
    speech: Sequence[Span]
    whisper_starts: dict[int, float]  # by the index of a word
    seconds_per_position: float

    def errors(self, alignment_heads: Heads, time_map_heads: Heads) -> list[float]:
        """Times the words as the server would with these heads."""
        weights = torch.stack([self.decoder[head] for head in alignment_heads])
        if time_map_heads:
            weights @= torch.stack([self.encoder[head] for head in time_map_heads]).float().mean(0)
        frames, _ = align([Attended(weights, [], median_filter_width=1)])
        times = [frame * self.seconds_per_position for frame in frames]
        words = tighten(time_words(self.words, times, [1.0] * len(times)), self.speech)
        return [words[index].start - start for index, start in self.whisper_starts.items()]


async def whisper_words(samples: Sequence[Sample], scratch: Path) -> list[WordStarts]:
    server = Server(Setup((BASE,), compile=False), scratch / "server.log")
    try:
        await server.start()
        return [await server.word_starts(sample) for sample in samples]
    finally:
        await server.stop()


def record(rig: Rig, sample: Sample, whisper: WordStarts) -> Clip:
    """Transcribes a clip, and keeps the weights of all its attention."""
    spec, samples = rig.spec, read_audio(sample.path)
    assert isinstance(spec, CanarySpec)
    assert isinstance(rig.encoder, CanaryEncoder)
    media = torch.from_numpy(samples)[None].view(torch.uint8)
    encoder: list[Tensor] = []
    rig.encoder.forward(media, None, watch=lambda attention: encoder.append(attention[:, 0].half()))
    rig.encode(samples.tobytes(), 0)
    lease, prompt = rig.lease(0, [0]), spec.prompt(sample.language, sample.language)
    (tokens,) = rig.run(rig.job(lease, prompt))
    decoder = []

    def watch(_layer: int, queries: Tensor, keys: Tensor) -> None:
        scores = queries[:, len(prompt) - 1 :] @ keys.mT
        decoder.append((scores * spec.decoder.head_dim**-0.5).softmax(dim=2))

    extend(rig.runner.state, PrefillChunk([*prompt, *tokens], 0, 0, 0, lease.cross_length), watch)
    words = group_words(keeping_spaces(rig.checkpoint.tokenizer), tokens)
    shared = shared_words(sample.text, [(word.text, 0.0) for word in words], whisper)
    return Clip(
        encoder=torch.stack(encoder),
        decoder=torch.stack(decoder),
        words=words,
        speech=speech_spans(SileroVad().feed(samples)),
        whisper_starts={ours: whisper[theirs][1] for ours, theirs in shared},
        seconds_per_position=spec.seconds_per_position,
    )


def errors_of(clips: Sequence[Clip], alignment: Heads, time_map: Heads) -> list[float]:
    return [error for clip in clips for error in clip.errors(alignment, time_map)]


def choose(attention: Tensor, errors: Callable[[Heads], list[float]]) -> Heads:
    """Adds the head that helps most, for as long as one does."""

    def cost(heads: Heads) -> float:
        return statistics.fmean(min(abs(error), 5 * TOLERANCE) for error in errors(heads))

    every = itertools.product(range(attention.shape[0]), range(attention.shape[1]))
    first, *others = sorted(every, key=lambda head: cost((head,)))[:_CANDIDATES]
    chosen: Heads = (first,)
    while len(chosen) < _MOST_HEADS:
        more = min(((*chosen, head) for head in others if head not in chosen), key=cost)
        if cost(more) >= cost(chosen):
            break
        chosen = more
    return tuple(sorted(chosen))


def study(clips: Sequence[Clip], spec: CanarySpec) -> None:
    choosing, judging = clips[: len(clips) // 2], clips[len(clips) // 2 :]

    def report(name: str, alignment: Heads, time_map: Heads) -> None:
        chose, judged = (
            percent_close(errors_of(half, alignment, time_map)) for half in (choosing, judging)
        )
        print(f"{name}: alignment_heads={alignment}, time_map_heads={time_map}")
        print(f"  within {TOLERANCE} s: {chose:.1f}% where chosen, {judged:.1f}% elsewhere")

    report("In use", spec.alignment_heads, spec.time_map_heads)
    plain = choose(clips[0].decoder, lambda heads: errors_of(choosing, heads, ()))
    report("Best without a time map", plain, ())
    time_map = choose(clips[0].encoder, lambda heads: errors_of(choosing, plain, heads))
    alignment = choose(clips[0].decoder, lambda heads: errors_of(choosing, heads, time_map))
    report("Best", alignment, time_map)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that holds speech/")
    parser.add_argument("--model", default=CANARY, help="a hub name or a folder")
    parser.add_argument("--limit", type=int, metavar="N", help="only N clips: a quick check")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="slotstream-heads-") as scratch:
        samples = Data(arguments.data, Path(scratch), arguments.limit).read("speech")
        whisper = asyncio.run(whisper_words(samples, Path(scratch)))
    rig = Rig(arguments.model, slots=1, self_slots=1, precision="auto")
    if not isinstance(rig.spec, CanarySpec):
        parser.error(f"{arguments.model} is not a Canary model")
    study([record(rig, *pair) for pair in zip(samples, whisper, strict=True)], rig.spec)


if __name__ == "__main__":
    main()
