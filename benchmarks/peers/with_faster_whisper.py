"""faster-whisper in int8, sequential or batched."""

import bisect
import itertools
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
from faster_whisper import BatchedInferencePipeline, WhisperModel, decode_audio

from benchmarks.audio import RATE
from benchmarks.peers.worker import Answer, Options, Request, Worker, serve

# As Slotstream decodes by default: greedily, one sample a fallback, each window by itself.
_DECODING = {"beam_size": 1, "best_of": 1, "condition_on_previous_text": False}
_WINDOW_SAMPLES = 30 * RATE


def load(options: Options) -> list[Worker]:
    model = WhisperModel(
        options.model,
        device="cpu",
        compute_type="int8",
        cpu_threads=options.threads,
        num_workers=options.workers,
    )
    pipeline = BatchedInferencePipeline(model)

    def sequential(requests: list[Request]) -> list[Answer]:
        return [_answer(model.transcribe(each.path, **_options(each))[0]) for each in requests]

    def batched(requests: list[Request]) -> list[Answer]:
        clips = [decode_audio(each.path) for each in requests]
        languages = [each.language for each in requests]
        if max(map(len, clips)) <= _WINDOW_SAMPLES and len(set(languages)) == 1:
            return _as_one_batch(pipeline, clips, languages[0])
        return [
            _answer(pipeline.transcribe(clip, language=language, **_DECODING)[0])
            for clip, language in zip(clips, languages, strict=True)
        ]

    return [batched if options.batched else sequential] * options.workers


def _options(request: Request) -> dict[str, Any]:
    # `multilingual` detects the language of each window, which is its best for mixed speech.
    language = {"language": request.language} if request.language else {"multilingual": True}
    return _DECODING | language | {"initial_prompt": request.prompt or None}


def _as_one_batch(pipeline: Any, clips: list[Any], language: str) -> list[Answer]:
    """The pipeline batches the windows of one recording, so short clips are joined into one."""
    edges = [0.0, *itertools.accumulate(len(clip) / RATE for clip in clips)]
    segments, _ = pipeline.transcribe(
        np.concatenate(clips),
        language=language,
        clip_timestamps=[{"start": start, "end": end} for start, end in itertools.pairwise(edges)],
        batch_size=len(clips),
        **_DECODING,
    )
    by_clip: list[list[Any]] = [[] for _ in clips]
    for segment in segments:
        by_clip[bisect.bisect(edges, (segment.start + segment.end) / 2) - 1].append(segment)
    return list(map(_answer, by_clip))


def _answer(segments: Iterable[Any]) -> Answer:
    """faster-whisper streams no tokens: its first text is its first segment."""
    text, first_token_at = "", None
    for segment in segments:
        first_token_at = first_token_at or time.monotonic()
        text += segment.text
    return text, first_token_at


if __name__ == "__main__":
    serve(load)
