"""Reads what `--format json` wrote, in this version or an earlier one."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from slotstream.client.results import Segment, Transcript, Word

_SPACE = re.compile(r"\s*")
_LATEST_TIME = 1e9  # seconds


@dataclass(frozen=True)
class SavedResult:
    file: str  # the media that it was made from
    content: Transcript | list[str]  # The list holds captions.

    @property
    def lacks_word_times(self) -> bool:
        if isinstance(self.content, list):
            return False
        return bool(self.content.text) and not self.content.words


def read_saved(data: bytes) -> list[SavedResult]:
    """Returns a result for each input of the run. A ValueError says what is wrong with the data."""
    try:
        records = list(_objects(data.decode("utf-8-sig")))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"this is not JSON: {error}") from None
    if not records:
        raise ValueError("the file is empty")
    if all(isinstance(record, dict) and "start" in record for record in records):
        records = [{"file": "-", "segments": records}]  # --live writes a segment on each line.
    return [SavedResult(_get(record, "file", str, "-"), _content(record)) for record in records]


def _objects(text: str) -> Iterator[Any]:
    """One a line, or indented by another tool."""
    decoder, position = json.JSONDecoder(), 0
    while (space := _SPACE.match(text, position)) and space.end() < len(text):
        value, position = decoder.raw_decode(text, space.end())
        yield value


def _content(record: dict[str, Any]) -> Transcript | list[str]:
    if "captions" in record:
        return [str(caption) for caption in _get(record, "captions", list)]
    language = _get(record, "language", str, "")
    saved = enumerate(_get(record, "segments", list))
    segments = [_segment(number, fields, language) for number, fields in saved]
    return Transcript(
        # From the segments, so that a correction made there reaches every format.
        text="".join(segment.text for segment in segments).strip(),
        language=language,
        language_probability=None,
        duration=max((segment.end for segment in segments), default=0.0),
        segments=segments,
        finish_reason="unknown",
        warnings=[],
        request_id="",
        model="",
    )


def _segment(number: int, fields: Any, language: str) -> Segment:
    words = [
        Word(_get(word, "word", str), _time(word, "start"), _time(word, "end"), probability=1.0)
        for word in _get(fields, "words", list, [])
    ]
    if (channel := _get(fields, "channel", int, 0)) < 0:
        raise ValueError(f"channels count from 0, and one is {channel}")
    return Segment(
        id=number,
        start=_time(fields, "start"),
        end=_time(fields, "end"),
        text=_get(fields, "text", str),
        words=words,
        channel=channel,
        language=_get(fields, "language", str, language),
    )


def _time(fields: Any, name: str) -> float:
    seconds: float = _get(fields, name, int | float)
    if not 0 <= seconds <= _LATEST_TIME:
        raise ValueError(f"{name!r} must be a time in seconds, not {seconds}")
    return seconds


def _get(fields: Any, name: str, kind: Any, default: Any = None) -> Any:
    value = fields.get(name, default) if isinstance(fields, dict) else None
    if not isinstance(value, kind):
        raise ValueError(f"this is not what --format json writes: {name!r} is missing or wrong")
    return value
