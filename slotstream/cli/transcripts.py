"""The formats in which `slotstream transcribe` writes, for whole files and for live segments."""

from dataclasses import dataclass, field
from enum import StrEnum
from itertools import count

from slotstream import subtitles
from slotstream.cli.terminal import json_line, printable
from slotstream.client.results import Collector, Segment, Word


class TranscriptFormat(StrEnum):
    TEXT = "text"
    JSON = "json"
    SRT = "srt"
    VTT = "vtt"


@dataclass(frozen=True)
class TranscriptFormatter:
    format: TranscriptFormat
    max_line_width: int
    _cue_numbers: "count[int]" = field(default_factory=lambda: count(1))

    def whole(self, file: str, events: Collector) -> str:
        transcript = events.transcript()
        match self.format:
            case TranscriptFormat.TEXT:
                return f"{printable(transcript.text)}\n"
            case TranscriptFormat.SRT:
                return subtitles.to_srt(transcript.segments, max_line_width=self.max_line_width)
            case TranscriptFormat.VTT:
                return subtitles.to_vtt(transcript.segments, max_line_width=self.max_line_width)
        # No request id and no scores, whose last digits vary: two runs give the same file.
        return json_line(
            {
                "file": file,
                "text": transcript.text,
                "language": transcript.language,
                "duration": round(transcript.duration, 3),
                "segments": [_fields(segment) for segment in transcript.segments],
                "finish_reason": transcript.finish_reason,
                "warnings": transcript.warnings,
            }
        )

    def header(self) -> str:
        return subtitles.VTT_HEADER if self.format is TranscriptFormat.VTT else ""

    def segment(self, segment: Segment) -> str:
        cues = subtitles.cues(segment, self.max_line_width)
        match self.format:
            case TranscriptFormat.TEXT:
                return f"{printable(segment.text.strip())}\n"
            case TranscriptFormat.SRT:
                return "".join(cue.srt(next(self._cue_numbers)) for cue in cues)
            case TranscriptFormat.VTT:
                return "".join(cue.vtt() for cue in cues)
        return json_line({"file": "-", **_fields(segment)})


def _fields(segment: Segment) -> dict[str, object]:
    words = [
        {"word": word.word, **_times(word), "probability": round(word.probability, 2)}
        for word in segment.words
    ]
    return {**_times(segment), "text": segment.text, "channel": segment.channel, "words": words}


def _times(timed: Segment | Word) -> dict[str, float]:
    return {"start": round(timed.start, 3), "end": round(timed.end, 3)}
