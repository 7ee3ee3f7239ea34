"""Checks a window's text against its speech, and decodes what is missing or foreign by itself."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from slotstream.gateway.replicas.lease import ReplicaLease
from slotstream.gateway.speech import coverage
from slotstream.gateway.speech.adapter import Doubt, SpeechAdapter, WindowResult
from slotstream.gateway.speech.coverage import TimedText
from slotstream.gateway.speech.vad import Span
from slotstream.gateway.speech.windows import Window, measured
from slotstream.gateway.text.detokenizer import decode_text

Pieces = list[Window | WindowResult]  # in order; a Window is yet to be transcribed

_MOST_LOOKS = 4  # for one result
# A stretch was missing if, alone, it gives this many more letters, and this share more.
_MORE_LETTERS, _MORE_SHARE = 6, 0.25


async def with_doubts(
    adapter: SpeechAdapter, lease: ReplicaLease, result: WindowResult, *, prompted: bool
) -> WindowResult:
    """Adds the stretches that deserve a second look. A sound window costs no VAD and no pass."""
    if result.cut_short:
        return result
    texts = _texts(adapter, result)
    # What a prompt quotes is often skipped, and other text fills its time.
    suspect = prompted or coverage.looks_incomplete(_speech(result), texts)
    if not (weak := coverage.weak_text(texts, result.language_probability)) and not suspect:
        return result
    result = replace(result, window=await measured(result.window))
    if not (speech := _speech(result)):
        return result
    segments, missing = result.segments, []
    if prompted or coverage.looks_incomplete(speech, texts):
        if segments and not segments[0].words:
            prompt = adapter.prompt(result.language, None, timestamps=False)
            segments = await adapter.align(lease, result.window, prompt, segments, _end(result))
        missing = coverage.missing_speech(speech, [w for each in segments for w in each.words])
    words = [word for segment in segments for word in segment.words]

    def written_in(span: Span) -> int:
        inside = (word for word in words if span.start <= (word.start + word.end) / 2 <= span.end)
        return sum(coverage.letters(word.text) for word in inside)

    foreign = coverage.foreign_speech(result.window.speech or (), weak, result.language_probability)
    doubts = [Doubt(span, written_in(span)) for span in missing] + list(map(Doubt, foreign))
    return replace(result, doubts=tuple(doubts))


async def look_again(
    adapter: SpeechAdapter,
    result: WindowResult,
    transcribe: Callable[[Window], Awaitable[WindowResult | None]],
) -> Pieces:
    """Returns what takes the result's place: itself, with what it misses, or its window in pieces.

    Where a stretch turns out to hold text, both its sides are decoded anew too. The times of text
    around a skip are not to be trusted, and cutting by them would lose words or repeat them.
    """
    window, missed = result.window, []
    assert window.speech
    for number, doubt in enumerate(result.doubts):
        before, stretch, after = window.around(doubt.span, result.language)
        # Words that have been sent stand, so only what follows them can be added.
        allowed = not (window.prefix and (after or not before or doubt.written != 0))
        if allowed and adapter.options.fallback and number < _MOST_LOOKS:
            if before or after or not window.alone:
                second = await transcribe(await measured(stretch.by_itself()))
                if second and _mends(adapter, second, result, doubt):
                    first = _up_to(result, doubt.span.start) if window.prefix else before
                    return [piece for piece in (first, second, after) if piece]
                if second and _is_sound(second):
                    continue  # The text was there after all.
            elif halves := coverage.halves(window.speech):
                return [window.around(half, result.language)[1].by_itself() for half in halves]
        if doubt.written is not None:
            missed.append(doubt.span)
    return [replace(result, doubts=(), missed=tuple(missed))]


def _mends(adapter: SpeechAdapter, second: WindowResult, first: WindowResult, doubt: Doubt) -> bool:
    if not _is_sound(second):
        return False
    if second.language != first.language:
        return True
    if doubt.written is None:
        return False
    found = sum(coverage.letters(each.text) for each in _texts(adapter, second))
    skips_too = any(its.written is not None for its in second.doubts)
    # Other text may have filled the stretch's time, with as many letters.
    tokens, earlier = second.text()[0], set(first.text()[0])
    is_new = sum(token in earlier for token in tokens) < len(tokens) / 2
    return skips_too or is_new or found - doubt.written >= max(_MORE_LETTERS, _MORE_SHARE * found)


def _is_sound(result: WindowResult) -> bool:
    """Amplified and alone, music and noise invite invention. So doubtful text needs the VAD."""
    decoded = result.decoded
    likely = result.window.clear or not (decoded.unsure or decoded.no_speech)
    return bool(result.segments) and likely and not decoded.repeats


def _up_to(result: WindowResult, seconds: float) -> WindowResult:
    segments = [
        replace(each, end=max(each.start, min(each.end, seconds))) for each in result.segments
    ]
    return replace(result, segments=segments, doubts=())


def _texts(adapter: SpeechAdapter, result: WindowResult) -> list[TimedText]:
    return [
        TimedText(
            Span(segment.start, segment.end),
            decode_text(adapter.tokenizer, segment.tokens),
            sum(segment.logprobs) / max(1, len(segment.logprobs)),
        )
        for segment in result.segments
    ]


def _end(result: WindowResult) -> float:
    return result.rest.start - result.window.start if result.rest else result.window.seconds


def _speech(result: WindowResult) -> list[Span]:
    """Returns the speech that is the result's to write. Until it is measured, all counts."""
    end, speech = _end(result), result.window.speech
    spans = [Span(0.0, end)] if speech is None else speech
    return [Span(span.start, min(span.end, end)) for span in spans if span.start < end]
