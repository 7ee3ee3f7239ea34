"""Whisper's prompts, and the segments that its timestamp tokens mark."""

import copy
import re
from collections.abc import Sequence
from dataclasses import replace

from model_runtime.config import PROMPT_ROWS, SAMPLE_RATE
from model_runtime.families.whisper import WINDOW_SAMPLES, WhisperSpec
from slotstream.errors import invalid
from slotstream.gateway.models import ServedModel
from slotstream.gateway.replicas.lease import ReplicaLease
from slotstream.gateway.speech.adapter import DecodingResult, SpeechAdapter, WindowResult
from slotstream.gateway.speech.options import language_code
from slotstream.gateway.speech.segments import TokenSegment, fit_to_speech, group_words, long_pauses
from slotstream.gateway.speech.windows import LIVE, LONG_PAUSE, Endpointing, Window, measured
from slotstream.gateway.text.detokenizer import decode_text, encode_text
from slotstream_protos.internal.decoder_pb2 import Probe, SamplingParams
from slotstream_protos.v1.speech_pb2 import TASK_TRANSLATE, TranscribeOptions

# A window costs much the same however full it is, so it holds all but the longest pauses...
FILE = Endpointing(WINDOW_SAMPLES / SAMPLE_RATE, 5.0, LONG_PAUSE)
# ...unless it is one segment.
UNTIMED_FILE = replace(FILE, pause_when_empty=LONG_PAUSE)

# More than fits in any prompt. The rest is not worth tokenising.
_MAX_CHARACTERS = 8_000
# Seconds of speech after the last timestamp. Any less is the timestamp's own error.
_MISSED = 0.8
_MISSED_AT_LIMIT = 0.1
# What a window must get through, in seconds and tokens, for its rest to get an encoder pass.
_MIN_PROGRESS = 0.5
_MIN_TOKENS = 8
# "This recording is written down in simplified (traditional) characters."
_SCRIPTS = (
    (("hans", "cn", "sg"), "这段录音用简体字记录。"),
    (("hant", "tw", "hk", "mo"), "這段錄音用繁體字記錄。"),
)


class WhisperAdapter(SpeechAdapter):
    """A prompt is: <|startofprev|>, hotwords, earlier text, then the start sequence."""

    def __init__(self, model: ServedModel, asked: TranscribeOptions) -> None:
        super().__init__(model, asked)
        assert isinstance(model.spec, WhisperSpec)
        self._spec, params = model.spec, self.options.params
        positions = self._spec.max_target_positions
        free = positions - len(self._start("en", timestamps=self.options.timestamps))
        wanted = max(params.max_new_tokens, params.min_new_tokens)
        if wanted > free:
            raise invalid(f"this model can make at most {free} new tokens in a window")
        # Whisper was trained with at most half of its positions given to earlier text.
        room = max(0, min(positions // 2, free - wanted) - 1)
        words = ", ".join(word.strip() for word in asked.hotwords if word.strip())
        hotwords = self._encode(words and words[:_MAX_CHARACTERS] + ".")
        if len(hotwords) > room:
            raise invalid(f"the hotwords take more than the {room} tokens that fit; give fewer")
        script = self._encode(_script_sample(asked))
        self._script = script if len(script) + len(hotwords) <= room else []
        self._hotwords, self._room = hotwords, room - len(hotwords) - len(self._script)
        self.initial_context = self._encode(asked.prompt[-_MAX_CHARACTERS:])
        self.prompted = bool(hotwords or self.initial_context)
        if len(self.initial_context) > self._room:
            self.warnings.append(f"the prompt is too long; its last {self._room} tokens were used")

    def endpointing(self, *, live: bool) -> Endpointing:
        return LIVE if live else FILE if self.options.timestamps else UNTIMED_FILE

    def language_prompt(self) -> list[int]:
        return [self._spec.decoder_start_token_id]

    def prompt(
        self, language: str, context: Sequence[int] | None, *, timestamps: bool
    ) -> list[int]:
        earlier = list(self._script) if language == "zh" else []
        if context is not None:
            earlier += [*self._hotwords, *context[max(0, len(context) - self._room) :]]
        start = self._start(language, timestamps=timestamps)
        return [self._spec.previous_token, *earlier, *start] if earlier else start

    def sampling_params(self, window: Window, prompt: Sequence[int]) -> SamplingParams:
        params = copy.deepcopy(self.options.params)
        params.timestamps = self.options.timestamps
        if params.timestamps and not params.HasField("max_new_tokens"):
            # Half of the positions, as in training. Only a loop is likely to want more, and what
            # does can go on from its last timestamp.
            positions = self._spec.max_target_positions
            usual = min(positions // 2, positions - len(prompt))
            params.max_new_tokens = max(usual, params.min_new_tokens)
        return params

    def no_speech_probe(self, prompt: Sequence[int]) -> Probe | None:
        start = prompt.index(self._spec.decoder_start_token_id)
        reachable = len(prompt) - start <= PROMPT_ROWS
        return Probe(position=start, token=self._spec.no_speech_token) if reachable else None

    async def make_segments(
        self,
        lease: ReplicaLease,
        window: Window,
        language: str,
        decoded: DecodingResult,
        prefix_tokens: list[int],
    ) -> WindowResult:
        segments, timestamps = self._split(window, decoded), self.options.timestamps
        if decoded.stopped and segments and window.seconds - segments[-1].end >= _MISSED:
            window = await measured(window)
            if window.speech_after(segments[-1].end) >= _MISSED:
                segments = self._split(window, await self._decode_last(lease, window, decoded))
        interrupted = False
        if timestamps and not decoded.stopped and segments and not segments[-1].closed:
            interrupted = len(segments) == 1
            segments = segments[:-1] or [await self._close(lease, window, decoded, segments[0])]
        if prefix_tokens and segments:
            segments[0] = self._without_echo(segments[0], prefix_tokens)

        closed = bool(segments) and segments[-1].closed
        reached = segments[-1].end if closed else window.seconds
        missed = _MISSED if decoded.stopped else _MISSED_AT_LIMIT
        # Without the VAD, noise may fill the window, and the last timestamp is then its end.
        stretched = not self.options.vad and any(map(_is_stretched, segments))
        if window.seconds - reached >= missed or stretched:
            window = await measured(window)
        rest, cut_short = None, not decoded.stopped and not closed
        if window.speech is not None and window.speech_after(reached) >= missed:
            if reached >= _MIN_PROGRESS:
                rest = window.after(reached)
            elif decoded.stopped:
                segments[-1] = replace(segments[-1], end=window.seconds)
            else:
                cut_short = True

        seconds, speech = window.seconds if rest is None else reached, window.speech or ()
        segments = [fit_to_speech(segment, speech) for segment in fit_to_window(segments, seconds)]
        pauses = long_pauses(speech) if timestamps else []
        across = any(p.overlap(s.start, s.end) >= LONG_PAUSE for p in pauses for s in segments)
        if segments and (across or self.options.word_timestamps):
            start = self._start(language, timestamps=False)
            segments = await self.align(lease, window, start, segments, seconds)
        return WindowResult(window, decoded, segments, rest, cut_short, interrupted)

    def _start(self, language: str, *, timestamps: bool) -> list[int]:
        spec = self._spec
        tokens = [spec.decoder_start_token_id]
        if spec.languages:  # An English-only model is told neither a language nor a task.
            task = spec.translate_token if self.options.target_language else spec.transcribe_token
            tokens += [spec.languages[language], task]
        return tokens if timestamps else [*tokens, spec.timestamps.off]

    def _encode(self, text: str) -> list[int]:
        text = " ".join(text.split())
        return encode_text(self.tokenizer, " " + text) if text else []

    def _split(self, window: Window, decoded: DecodingResult) -> list[TokenSegment]:
        tokens, logprobs = decoded.tokens, decoded.logprobs
        if not self.options.timestamps:
            tokens, logprobs = self.text_only(tokens, logprobs)
        segments = split_at_timestamps(self._spec, tokens, logprobs, window.seconds)
        return [s for s in segments if decode_text(self.tokenizer, s.tokens).strip()]

    async def _decode_last(
        self, lease: ReplicaLease, window: Window, decoded: DecodingResult
    ) -> DecodingResult:
        """Decodes a last segment that Whisper opened and left empty, taking it to be cut off.

        Windows end at pauses, so it is whole, and this saves an encoder pass.
        """
        first, params = self._spec.timestamps.first, self.sampling_params(window, decoded.prompt)
        room = params.max_new_tokens - len(decoded.tokens)
        if min(decoded.tokens[-2:]) < first or room < _MIN_TOKENS:
            return decoded
        # The timestamp rules would start again at 0 s. The model gives timestamps without them.
        params.MergeFrom(SamplingParams(max_new_tokens=room, min_new_tokens=1, num_beams=1))
        params.timestamps = False
        more = await self.decode(lease, decoded.prompt + decoded.tokens, params)
        if not (more.stopped and more.tokens[-1] >= first and more.passes):
            return decoded
        tokens, logprobs = decoded.tokens + more.tokens, decoded.logprobs + more.logprobs
        return replace(decoded, tokens=tokens, logprobs=logprobs)

    async def _close(
        self, lease: ReplicaLease, window: Window, decoded: DecodingResult, segment: TokenSegment
    ) -> TokenSegment:
        """Ends the only segment at its last whole word, and asks the model for the time there."""
        partial = group_words(self.tokenizer, segment.tokens)[-1].token_count
        if len(segment.tokens) - partial < _MIN_TOKENS or decoded.repeats:
            return segment
        first, seconds = self._spec.timestamps.first, window.seconds
        times = range(self.position(min(segment.start, seconds)), self.position(seconds) + 1)
        params = SamplingParams(max_new_tokens=1, allowed_tokens=[first + time for time in times])
        responses = lease.decode(decoded.prompt + decoded.tokens[:-partial], params)
        (token,) = [token async for response in responses for token in response.tokens]
        end = (token - first) * self._spec.seconds_per_position
        tokens, logprobs = segment.tokens[:-partial], segment.logprobs[:-partial]
        return TokenSegment(segment.start, end, tokens, logprobs)

    def _without_echo(self, segment: TokenSegment, prefix_tokens: list[int]) -> TokenSegment:
        """Drops a first word that was heard twice, because a timestamp fell inside it."""
        last = group_words(self.tokenizer, prefix_tokens)[-1]
        first, *others = group_words(self.tokenizer, segment.tokens)
        if not others or first.text.casefold() != last.text.casefold():
            return segment
        echo = first.token_count
        return replace(segment, tokens=segment.tokens[echo:], logprobs=segment.logprobs[echo:])


def _script_sample(asked: TranscribeOptions) -> str:
    """Whisper has one token for Chinese, and writes it in the script of the text before."""
    typed = [asked.language] if asked.language.strip() else asked.language_candidates
    tags = (re.split(r"[-_. ]+", each.strip().lower()) for each in typed)
    subtags = [subtag for tag in tags if language_code(tag[0]) == "zh" for subtag in tag[1:]]
    samples = (text for subtag in subtags for names, text in _SCRIPTS if subtag in names)
    return "" if asked.task == TASK_TRANSLATE or asked.target_language else next(samples, "")


def split_at_timestamps(
    spec: WhisperSpec, tokens: Sequence[int], logprobs: Sequence[float], seconds: float
) -> list[TokenSegment]:
    """Returns the text between timestamps, whose times may lie past the window's `seconds`."""
    segments = []
    start = 0.0
    text: list[int] = []
    scores: list[float] = []
    for token, logprob in zip(tokens, logprobs, strict=True):
        if token < spec.eos_token_id:
            text.append(token)
            scores.append(logprob)
        elif token >= spec.timestamps.first:
            time = max(start, (token - spec.timestamps.first) * spec.seconds_per_position)
            if text:
                segments.append(TokenSegment(start, time, text, scores))
            start, text, scores = time, [], []
    if text:
        segments.append(TokenSegment(start, max(start, seconds), text, scores, closed=False))
    return segments


def _is_stretched(segment: TokenSegment) -> bool:
    return segment.end - segment.start > LONG_PAUSE + len(segment.tokens) / 2


def fit_to_window(segments: Sequence[TokenSegment], seconds: float) -> list[TokenSegment]:
    """Joins text past the window's end to the segment before: the model's clock can run fast."""
    fitted: list[TokenSegment] = []
    for segment in segments:
        if segment.start < seconds:
            fitted.append(replace(segment, end=min(segment.end, seconds)))
        elif fitted:
            last = fitted[-1]
            tokens, logprobs = last.tokens + segment.tokens, last.logprobs + segment.logprobs
            fitted[-1] = TokenSegment(last.start, seconds, tokens, logprobs)
        else:
            fitted.append(replace(segment, start=0.0, end=seconds))
    return fitted
