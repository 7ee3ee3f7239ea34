"""The events of a stream, and the results that they add up to. Times are in seconds."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length", "unknown"]


@dataclass(frozen=True)
class Started:
    """The request was admitted. Its id names it in logs and in `evict`."""

    request_id: str
    model: str


@dataclass(frozen=True)
class TextDelta:
    """Provisional text, in whole characters. The window's segments replace it."""

    text: str
    token_ids: list[int]
    logprobs: list[float]
    window: int
    channel: int


@dataclass(frozen=True)
class Retract:
    """Withdraws every delta that the window has sent so far."""

    window: int
    channel: int
    reason: str


@dataclass(frozen=True)
class Word:
    word: str
    start: float
    end: float
    probability: float


@dataclass(frozen=True)
class Segment:
    """Final text: a stretch of a recording, or one caption (without times)."""

    id: int
    start: float
    end: float
    text: str
    words: list[Word] = field(default_factory=list)
    channel: int = 0
    window: int = 0
    seek: int = 0
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    temperature: float = 0.0
    avg_logprob: float = 0.0
    compression_ratio: float = 0.0
    no_speech_prob: float = 0.0
    language: str = ""  # as it is spoken, even if the text is a translation


@dataclass(frozen=True)
class SpeechStarted:
    """Comes at once, so perhaps before the text of earlier turns."""

    turn: int
    time: float


@dataclass(frozen=True)
class SpeechStopped:
    """Comes once the pause has lasted long enough. `time` is where that pause began."""

    turn: int
    time: float


@dataclass(frozen=True)
class Committed:
    """The turn takes no more audio. Its last segments, and then its `Turn`, follow."""

    turn: int
    cleared: bool


@dataclass(frozen=True)
class Turn:
    """A turn's last event, with its segments joined as `text`."""

    id: int
    start: float
    end: float
    text: str
    language: str
    warnings: list[str]
    cleared: bool


@dataclass(frozen=True)
class Done:
    """The last event of a request that succeeded."""

    finish_reason: FinishReason
    warnings: list[str]
    language: str
    language_probability: float | None
    duration: float


# These come only with `turn_events`.
_TurnEvent = SpeechStarted | SpeechStopped | Committed | Turn
Event = Started | TextDelta | Retract | Segment | Done | _TurnEvent


@dataclass(frozen=True)
class Transcript:
    text: str
    language: str
    # None if the language was given.
    language_probability: float | None
    duration: float
    segments: list[Segment]
    finish_reason: FinishReason
    warnings: list[str]
    request_id: str
    model: str

    @property
    def words(self) -> list[Word]:
        """Empty unless `word_timestamps` was asked for."""
        return [word for segment in self.segments for word in segment.words]


@dataclass(frozen=True)
class Caption:
    # The first caption, its prompt included.
    text: str
    # One for each prompt, in their order.
    captions: list[Segment]
    finish_reason: FinishReason
    warnings: list[str]
    request_id: str
    model: str


class Collector:
    """Internal: adds a stream's events up to its result."""

    _started: Started
    _done: Done

    def __init__(self) -> None:
        self._segments: list[Segment] = []

    def add(self, event: Event) -> None:
        match event:
            case Started():
                self._started = event
            case Segment():
                self._segments.append(event)
            case Done():
                self._done = event

    def transcript(self) -> Transcript:
        return Transcript(
            text="".join(segment.text for segment in self._segments).strip(),
            segments=self._segments,
            **vars(self._started),
            **vars(self._done),
        )

    def caption(self) -> Caption:
        captions = sorted(self._segments, key=lambda segment: segment.window)
        return Caption(
            text=captions[0].text,
            captions=captions,
            finish_reason=self._done.finish_reason,
            warnings=self._done.warnings,
            **vars(self._started),
        )
