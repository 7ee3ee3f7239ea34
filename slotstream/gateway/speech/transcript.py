"""Makes a request's events: numbers windows and segments, orders them, and gathers warnings."""

import bisect
from collections.abc import Iterable, Iterator, Sequence

from slotstream.gateway.speech.adapter import SpeechAdapter, WindowResult
from slotstream.gateway.speech.language import Language
from slotstream.gateway.speech.segments import TokenSegment
from slotstream.gateway.speech.vad import Span
from slotstream.gateway.text.detokenizer import decode_text
from slotstream_protos.v1 import events_pb2
from slotstream_protos.v1.events_pb2 import Done, Event, Retract, Segment, TextDelta, Word

Update = TextDelta | Retract | WindowResult

_MAX_WARNINGS = 20
# Seconds of what sounds like speech, and gave no text, that deserve a warning.
_MISSED_SPEECH = 1.0
_NO_TEXT = "there may be speech, but the model gave no text for it"


class TranscriptBuilder:
    """Takes each window's updates in turn. A result is a window's last update."""

    def __init__(self, adapter: SpeechAdapter, channels: int) -> None:
        self._adapter = adapter
        self._interleaved = channels > 1
        self._window = 0
        self._segments = 0
        self._held: list[Segment] = []  # by start; another channel may still come before them
        self._finish_reason = events_pb2.FINISH_REASON_STOP
        self._warnings: list[str] = []
        self._further_warnings = 0
        self._told_of_clipping = False

    def add(self, update: Update) -> Iterator[Event]:
        if isinstance(update, WindowResult):
            for segment in update.segments:
                bisect.insort(self._held, self._segment(update, segment), key=lambda s: s.start)
            self._check(update)
            self._window += 1
            if not self._interleaved:
                yield from self.release(before=float("inf"))
        else:
            update.window = self._window
            yield Event(delta=update) if isinstance(update, TextDelta) else Event(retract=update)

    def release(self, before: float) -> Iterator[Event]:
        """Call it once no window that is still to come starts before this time."""
        while self._held and self._held[0].start < before:
            segment = self._held.pop(0)
            segment.id = self._segments
            self._segments += 1
            yield Event(segment=segment)

    def finish(
        self, seconds: float, languages: Iterable[Language], warnings: Sequence[str] = ()
    ) -> Iterator[Event]:
        yield from self.release(before=float("inf"))
        done = Done(
            finish_reason=self._finish_reason,
            warnings=[*self._adapter.warnings, *warnings, *self._warnings],
            language=self._adapter.options.language or "",
            duration=seconds,
        )
        if self._further_warnings:
            done.warnings.append(f"and {self._further_warnings} more such windows")
        if guesses := [guess for language in languages if (guess := language.best())]:
            best = max(guesses, key=lambda guess: guess.weight)
            done.language, done.language_probability = best.language, best.probability
        yield Event(done=done)

    def _segment(self, result: WindowResult, segment: TokenSegment) -> Segment:
        window, decoded = result.window, result.decoded

        def clock(seconds: float) -> float:
            # Rounded down to milliseconds, so that no time lies past the end of the recording.
            return int((window.start + seconds) * 1000 + 1e-6) / 1000

        words = [
            Word(word=w.text, start=clock(w.start), end=clock(w.end), probability=w.probability)
            for w in segment.words
        ]
        return Segment(
            seek=int(window.start * 100),
            start=clock(segment.start),
            end=clock(segment.end),
            text=decode_text(self._adapter.tokenizer, segment.tokens),
            tokens=segment.tokens,
            logprobs=segment.logprobs,
            temperature=decoded.temperature,
            avg_logprob=decoded.avg_logprob,
            compression_ratio=decoded.compression_ratio,
            no_speech_prob=decoded.no_speech_prob,
            words=words if self._adapter.options.word_timestamps else (),
            channel=window.channel,
            window=self._window,
            language=result.language,
        )

    def warnings(self, result: WindowResult) -> list[str]:
        window, decoded = result.window, result.decoded
        problems = [(span, _NO_TEXT) for span in result.missed]
        whole = Span(0.0, window.seconds)
        if result.cut_short:
            problems.append((whole, "the token limit cut the text short"))
        elif not result.segments:
            if not problems and window.speech and window.speech_after(0.0) >= _MISSED_SPEECH:
                problems.append((whole, _NO_TEXT))
        elif decoded.repeats:
            problems.append((whole, "the text repeats itself, and may be wrong"))
        elif decoded.unsure:
            problems.append((whole, "the model is unsure of the text"))
        elif decoded.no_speech:
            problems.append(
                (whole, "the model doubts that there is speech, so the text may be invented")
            )
        if result.clipped and not self._told_of_clipping:
            problems.append(
                (whole, "the audio is clipped, so the text may be wrong; lower the gain")
            )
        channel = f" on channel {window.channel}" if self._interleaved else ""
        return [
            f"from {window.start + start:.1f} to {window.start + end:.1f} s{channel} {problem}"
            for (start, end), problem in problems
        ]

    def _check(self, result: WindowResult) -> None:
        if result.cut_short:
            self._finish_reason = events_pb2.FINISH_REASON_LENGTH
        for warning in self.warnings(result):
            # Those about lost words have room of their own, so that no others crowd them out.
            alike = sum(
                each.endswith(_NO_TEXT) == warning.endswith(_NO_TEXT) for each in self._warnings
            )
            if alike < _MAX_WARNINGS:
                self._warnings.append(warning)
            else:
                self._further_warnings += 1
        self._told_of_clipping |= result.clipped
