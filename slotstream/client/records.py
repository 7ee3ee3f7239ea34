"""Results as the JSON that the command line writes, and the page saves."""

from typing import Any

from slotstream.client.results import Segment, Transcript, Word

_SEGMENT_SCORES = ("avg_logprob", "no_speech_prob", "compression_ratio", "temperature")


def transcript_record(file: str, transcript: Transcript) -> dict[str, Any]:
    return {
        "file": file,
        "text": transcript.text,
        "language": transcript.language,
        "language_probability": score(transcript.language_probability),
        "duration": round(transcript.duration, 3),
        "segments": [segment_record(segment) for segment in transcript.segments],
        "finish_reason": transcript.finish_reason,
        "warnings": transcript.warnings,
    }


def segment_record(segment: Segment) -> dict[str, Any]:
    words = [
        {"word": word.word, **_times(word), "probability": score(word.probability)}
        for word in segment.words
    ]
    return {
        **_times(segment),
        "text": segment.text,
        "channel": segment.channel,
        "language": segment.language,
        **{name: score(getattr(segment, name)) for name in _SEGMENT_SCORES},
        "words": words,
    }


def score(value: float | None) -> float | None:
    """Drops the digits that vary with the batch, so that two runs give the same file."""
    return None if value is None else round(value, 2) + 0.0  # The sum turns -0.0 into 0.0.


def _times(timed: Segment | Word) -> dict[str, float]:
    return {"start": round(timed.start, 3), "end": round(timed.end, 3)}
