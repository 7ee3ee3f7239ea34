"""The formats in which transcripts are written, for whole files and for live segments."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any

from slotstream import subtitles
from slotstream.cli.terminal import json_line, printable
from slotstream.client.results import Done, Event, Segment, Started, Transcript, Turn, Word
from slotstream.subtitles.rules import SubtitleRules

_SEGMENT_SCORES = ("avg_logprob", "no_speech_prob", "compression_ratio", "temperature")


class TranscriptFormat(StrEnum):
    TEXT = "text"
    JSON = "json"
    SRT = "srt"
    VTT = "vtt"

    @property
    def has_cues(self) -> bool:
        return self in (TranscriptFormat.SRT, TranscriptFormat.VTT)


@dataclass(frozen=True)
class TranscriptFormatter:
    rules: SubtitleRules
    channel_names: Sequence[str] | None  # None: channels are named only if several speak

    def whole(self, format: TranscriptFormat, file: str, transcript: Transcript) -> str:
        segments, names = transcript.segments, self.channel_names
        if format.has_cues:
            write = subtitles.to_srt if format is TranscriptFormat.SRT else subtitles.to_vtt
            return write(segments, channel_names=names, **asdict(self.rules))
        if format is TranscriptFormat.TEXT:
            labelled = names is not None or any(segment.channel for segment in segments)
            turns = subtitles.to_text(segments, channel_names=names).splitlines()
            return text_lines(turns if labelled else [transcript.text])
        return json_line(
            {
                "file": file,
                "text": transcript.text,
                "language": transcript.language,
                "language_probability": score(transcript.language_probability),
                "duration": round(transcript.duration, 3),
                "segments": [_fields(segment) for segment in segments],
                "finish_reason": transcript.finish_reason,
                "warnings": transcript.warnings,
            }
        )


class LiveFormatter:
    def __init__(self, format: TranscriptFormat, rules: SubtitleRules) -> None:
        self._format = format
        self._cues: subtitles.SubtitleWriter | None = None
        if format.has_cues:
            self._cues = subtitles.SubtitleWriter(
                "srt" if format is TranscriptFormat.SRT else "vtt", **asdict(rules)
            )

    def add(self, event: Event) -> str:
        """Returns what the event makes final."""
        if self._cues is None:
            return self._line(event) if isinstance(event, Segment) else ""
        match event:
            case Started():
                return self._cues.add()
            case Segment():
                return self._cues.add(event)
            case Turn() | Done():
                return self.flush()
        return ""

    def flush(self) -> str:
        return self._cues.flush() if self._cues else ""

    def _line(self, segment: Segment) -> str:
        if self._format is TranscriptFormat.TEXT:
            return text_lines([segment.text.strip()])
        return json_line({"file": "-", **_fields(segment)})


def text_lines(texts: Sequence[str]) -> str:
    return "".join(f"{printable(text)}\n" for text in texts)


def score(value: float | None) -> float | None:
    """Drops the digits that vary with the batch, so that two runs give the same file."""
    return None if value is None else round(value, 2) + 0.0  # The sum turns -0.0 into 0.0.


def _fields(segment: Segment) -> dict[str, Any]:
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


def _times(timed: Segment | Word) -> dict[str, float]:
    return {"start": round(timed.start, 3), "end": round(timed.end, 3)}
