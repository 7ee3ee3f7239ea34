"""Reads what `--format json` wrote, in this version or an earlier one."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from slotstream.client.results import Segment, Transcript, Word

_SPACE = re.compile(r"\s*")
# Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese put no spaces between words.
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff\uff00-\uffef\U00020000-\U0003ffff]"
)
_LATEST_TIME = 1e9  # seconds


@dataclass(frozen=True)
class SavedResult:
    file: str  # the media that it was made from
    content: Transcript | list[str]  # The list holds captions.
    text: str  # the record's own, which no format is made from

    @property
    def lacks_word_times(self) -> bool:
        if isinstance(self.content, list):
            return False
        return bool(self.content.text) and not self.content.words

    @property
    def ignores_an_edit(self) -> bool:
        """Whether `text` may have been corrected in place of what the formats are made from."""
        if isinstance(self.content, list):
            return bool(self.text) and [self.text] != self.content[:1]
        words = "".join(word.word for word in self.content.words)
        own, segments, spoken = ("".join(t.split()) for t in (self.text, self.content.text, words))
        return own not in ("", segments) and spoken in ("", segments)


def read_saved(data: bytes) -> list[SavedResult]:
    """Returns a result for each input of the run. A ValueError says what is wrong with the data."""
    try:
        # Windows PowerShell's `>` writes UTF-16.
        records = list(_objects(data.decode(json.detect_encoding(data))))
    except UnicodeDecodeError:
        raise ValueError("this is not JSON, or was not saved as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"this is not JSON: {error}") from None
    if not records:
        raise ValueError("the file is empty")
    if all(isinstance(record, dict) and "start" in record for record in records):
        records = [{"file": "-", "segments": records}]  # --live writes a segment on each line.
    return [
        SavedResult(_get(record, "file", str, "-"), _content(record), _get(record, "text", str, ""))
        for record in records
    ]


def _objects(text: str) -> Iterator[Any]:
    """One a line, or indented or gathered in a list by another tool."""
    decoder, position = json.JSONDecoder(), 0
    while (space := _SPACE.match(text, position)) and space.end() < len(text):
        value, position = decoder.raw_decode(text, space.end())
        yield from value if isinstance(value, list) else [value]


def _content(record: dict[str, Any]) -> Transcript | list[str]:
    if "captions" in record:
        return [str(caption) for caption in _get(record, "captions", list)]
    language = _get(record, "language", str, "")
    saved = enumerate(_get(record, "segments", list))
    segments = [_segment(number, fields, language) for number, fields in saved]
    if "".join(segment.text for segment in segments).strip() != record.get("text"):
        segments = [replace(segment, text=_spaced(segment.text)) for segment in segments]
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


def _spaced(text: str) -> str:
    """Gives back the space before a segment, which is easily lost in a correction."""
    return f" {text}" if text[:1].strip() and not _UNSPACED.search(text) else text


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
