"""Turns the chosen tokens of a window into timed text, and finds what they leave unsaid."""

import math
from dataclasses import dataclass, field, replace

from tokenizers import Tokenizer

from model_runtime.families.whisper import SECONDS_PER_POSITION
from slotstream.gateway.replicas.lease import ReplicaLease
from slotstream.gateway.speech import segments, words
from slotstream.gateway.speech.fallback import DecodingResult, decode, first_params, text_only
from slotstream.gateway.speech.options import SpeechOptions
from slotstream.gateway.speech.segments import TokenSegment
from slotstream.gateway.speech.windows import LONG_PAUSE, Window, measured
from slotstream.gateway.text.detokenizer import decode_text
from slotstream_protos.internal.decoder_pb2 import SamplingParams

# Seconds of speech after the last timestamp. Any less is the timestamp's own error.
_UNSAID = 0.8
_UNSAID_AT_LIMIT = 0.1
# What a window must get through, in seconds and tokens, for its rest to get an encoder pass.
_MIN_PROGRESS = 0.5
_MIN_TOKENS = 8


@dataclass(frozen=True)
class WindowResult:
    """The final result of one encoder pass."""

    window: Window
    hypothesis: DecodingResult
    cues: list[TokenSegment] = field(default_factory=list)
    rest: Window | None = None  # speech that the cues do not reach
    cut_short: bool = False  # by a token limit, with no way to go on
    interrupted: bool = False  # the rest begins in the middle of a sentence


@dataclass(frozen=True)
class PassageWriter:
    options: SpeechOptions
    tokenizer: Tokenizer
    lease: ReplicaLease
    language: str

    async def write(
        self, window: Window, hypothesis: DecodingResult, prefix_tokens: list[int]
    ) -> WindowResult:
        """`prefix_tokens` is the text before, if that was interrupted."""
        cues = self._split(window, hypothesis)
        if hypothesis.stopped and cues and window.seconds - cues[-1].end >= _UNSAID:
            window = await measured(window)
            if window.speech_after(cues[-1].end) >= _UNSAID:
                cues = self._split(window, await self._with_last_segment(hypothesis))
        interrupted = False
        if self.options.timestamps and not hypothesis.stopped and cues and not cues[-1].closed:
            interrupted = len(cues) == 1
            cues = cues[:-1] or [await self._close(cues[0], hypothesis, window.seconds)]
        if prefix_tokens and cues:
            cues[0] = self._without_echo(cues[0], prefix_tokens)
        closed = bool(cues) and cues[-1].closed
        reached = cues[-1].end if closed else window.seconds
        unsaid = _UNSAID if hypothesis.stopped else _UNSAID_AT_LIMIT
        if not cues or self.options.word_timestamps or window.seconds - reached >= unsaid:
            window = await measured(window)

        rest = None
        cut_short = not hypothesis.stopped and not closed
        if window.speech is not None and window.speech_after(reached) >= unsaid:
            if reached >= _MIN_PROGRESS:
                rest = window.after(reached)
            elif hypothesis.stopped:
                cues[-1] = replace(cues[-1], end=window.seconds)
            else:
                cut_short = True
        seconds = window.seconds if rest is None else reached
        cues = await self._time(segments.fit_to_window(cues, seconds), window, seconds)
        return WindowResult(window, hypothesis, cues, rest, cut_short, interrupted)

    def _split(self, window: Window, hypothesis: DecodingResult) -> list[TokenSegment]:
        spec = self.options.spec
        tokens, logprobs = hypothesis.tokens, hypothesis.logprobs
        if not self.options.timestamps:
            tokens, logprobs = text_only(spec, tokens, logprobs)
        cues = segments.split_at_timestamps(spec, tokens, logprobs, window.seconds)
        return [cue for cue in cues if decode_text(self.tokenizer, cue.tokens).strip()]

    async def _with_last_segment(self, hypothesis: DecodingResult) -> DecodingResult:
        """Whisper opens a segment and leaves it empty if it thinks that the window's end cuts it.

        Windows end at pauses, so it is made to say that segment, which saves an encoder pass.
        """
        spec, thresholds = self.options.spec, self.options.thresholds
        params = first_params(self.options, hypothesis.prompt)
        room = params.max_new_tokens - len(hypothesis.tokens)
        if min(hypothesis.tokens[-2:]) < spec.timestamps.first or room < _MIN_TOKENS:
            return hypothesis
        # The timestamp rules would start again at 0 s. The model gives timestamps without them.
        params.MergeFrom(SamplingParams(max_new_tokens=room, min_new_tokens=1, num_beams=1))
        params.timestamps = False
        prompt = hypothesis.prompt + hypothesis.tokens
        more = await decode(self.lease, spec, self.tokenizer, prompt, params)
        timed = more.stopped and more.tokens[-1] >= spec.timestamps.first
        if not (timed and more.passes(thresholds)):
            return hypothesis
        tokens, logprobs = hypothesis.tokens + more.tokens, hypothesis.logprobs + more.logprobs
        return replace(hypothesis, tokens=tokens, logprobs=logprobs)

    def _without_echo(self, cue: TokenSegment, prefix_tokens: list[int]) -> TokenSegment:
        """A timestamp in the middle of a sentence can fall inside a word, which is heard twice."""
        last = words.group_words(self.tokenizer, prefix_tokens)[-1]
        first, *others = words.group_words(self.tokenizer, cue.tokens)
        if not others or first.text.casefold() != last.text.casefold():
            return cue
        echo = first.token_count
        return replace(cue, tokens=cue.tokens[echo:], logprobs=cue.logprobs[echo:])

    async def _close(
        self, cue: TokenSegment, hypothesis: DecodingResult, seconds: float
    ) -> TokenSegment:
        """With no timestamp to go back to, asks the model for one after the last whole word."""
        partial = words.group_words(self.tokenizer, cue.tokens)[-1].token_count
        if len(cue.tokens) - partial < _MIN_TOKENS or hypothesis.repeats(self.options.thresholds):
            return cue
        spec = self.options.spec
        first = spec.timestamps.first
        times = range(_position(min(cue.start, seconds)), _position(seconds) + 1)
        params = SamplingParams(max_new_tokens=1, allowed_tokens=[first + time for time in times])
        responses = self.lease.decode(hypothesis.prompt + hypothesis.tokens[:-partial], params)
        (token,) = [token async for response in responses for token in response.tokens]
        end = (token - first) * SECONDS_PER_POSITION
        return TokenSegment(cue.start, end, cue.tokens[:-partial], cue.logprobs[:-partial])

    async def _time(
        self, cues: list[TokenSegment], window: Window, seconds: float
    ) -> list[TokenSegment]:
        speech = window.speech or ()
        cues = [segments.fit_to_speech(cue, speech) for cue in cues]
        pauses = segments.long_pauses(speech) if self.options.timestamps else []
        across = any(p.overlap(cue.start, cue.end) >= LONG_PAUSE for p in pauses for cue in cues)
        if not cues or not (across or self.options.word_timestamps):
            return cues

        alignment = await self.lease.align(
            self.options.prompts.start(self.language, timestamps=False),
            [token for cue in cues for token in cue.tokens],
            max(1, _position(seconds)),
        )
        times = [min(seconds, frame * SECONDS_PER_POSITION) for frame in alignment.frames]
        grouped = [words.group_words(self.tokenizer, cue.tokens) for cue in cues]
        timed = words.time_words(
            [word for group in grouped for word in group], times, alignment.probabilities
        )
        tight = iter(words.tighten(timed, speech))
        return [
            part
            for cue, group in zip(cues, grouped, strict=True)
            for part in segments.split_at_pauses(cue, [next(tight) for _ in group], pauses)
        ]


def _position(seconds: float) -> int:
    return math.floor(seconds / SECONDS_PER_POSITION + 1e-6)
