"""The formats in which transcripts are written, for whole files and for live segments."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum

from slotstream import subtitles
from slotstream.cli.terminal import json_line, printable
from slotstream.client.records import segment_record, transcript_record
from slotstream.client.results import Done, Event, Segment, Started, Transcript, Turn
from slotstream.subtitles.rules import SubtitleRules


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
        return json_line(transcript_record(file, transcript))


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
        return json_line({"file": "-", **segment_record(segment)})


def text_lines(texts: Sequence[str]) -> str:
    return "".join(f"{printable(text)}\n" for text in texts)
