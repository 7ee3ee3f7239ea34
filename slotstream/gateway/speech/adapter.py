"""What the speech pipeline asks of a model family, and the parts that families share."""

import copy
import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from slotstream.gateway.models import ServedModel
from slotstream.gateway.replicas.lease import ReplicaLease
from slotstream.gateway.speech.options import SpeechOptions
from slotstream.gateway.speech.segments import (
    TokenSegment,
    group_words,
    long_pauses,
    split_at_pauses,
    tighten,
    time_words,
)
from slotstream.gateway.speech.vad import Span
from slotstream.gateway.speech.windows import Endpointing, Prefix, Window
from slotstream.gateway.text.detokenizer import decode_text
from slotstream_protos.internal.decoder_pb2 import Finish, Probe, SamplingParams
from slotstream_protos.v1.speech_pb2 import TranscribeOptions

ScoredTokens = tuple[list[int], list[float]]  # and their log-probabilities


@dataclass(frozen=True, kw_only=True)
class DecodingResult:
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]
    stopped: bool  # False: the token limit ended it
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float  # 0 if the model has no token for it
    # Each by the request's threshold.
    repeats: bool
    unsure: bool
    no_speech: bool

    @property
    def passes(self) -> bool:
        return not self.repeats and not self.unsure


@dataclass(frozen=True)
class Doubt:
    """A stretch of a window that deserves a second look."""

    span: Span
    written: int | None = None  # its few letters of text. None: only its language is in doubt.


@dataclass(frozen=True)
class WindowResult:
    """The final text of one encoder pass."""

    window: Window
    decoded: DecodingResult
    segments: list[TokenSegment] = field(default_factory=list)
    rest: Window | None = None  # speech that the segments do not reach; it gets another pass
    cut_short: bool = False  # by a token limit, with no way to go on
    interrupted: bool = False  # the rest begins in the middle of a sentence
    language: str = ""
    language_probability: float = 1.0
    doubts: tuple[Doubt, ...] = ()
    missed: tuple[Span, ...] = ()  # speech that has no text, even after a second look
    clipped: bool = False

    def text(self) -> ScoredTokens:
        tokens = [token for segment in self.segments for token in segment.tokens]
        return tokens, [logprob for segment in self.segments for logprob in segment.logprobs]


class SpeechAdapter(ABC):
    """One request's view of its model. The constructor refuses what the family cannot honour."""

    def __init__(self, model: ServedModel, asked: TranscribeOptions) -> None:
        self.options = SpeechOptions(model, asked)
        # Segments are joined as they are, so it must decode a word with the space before it.
        self.tokenizer = model.tokenizer
        self.initial_context: list[int] = []  # the text tokens that precede the recording
        self.prompted = False  # The request gives text of its own, which the speech may quote.
        self.warnings: list[str] = []

    @abstractmethod
    def endpointing(self, *, live: bool) -> Endpointing:
        """Returns the rule by which audio is cut into windows."""

    @abstractmethod
    def language_prompt(self) -> list[int]:
        """Returns the tokens after which the model names the language that it hears."""

    @abstractmethod
    def prompt(
        self, language: str, context: Sequence[int] | None, *, timestamps: bool
    ) -> list[int]:
        """Returns the tokens that decoding starts from.

        `context` is earlier text, however long. None leaves out the hotwords too.
        """

    @abstractmethod
    def sampling_params(self, window: Window, prompt: Sequence[int]) -> SamplingParams:
        """Returns the parameters of a window's first decoding."""

    @abstractmethod
    async def make_segments(
        self,
        lease: ReplicaLease,
        window: Window,
        language: str,
        decoded: DecodingResult,
        prefix_tokens: list[int],
    ) -> WindowResult:
        """Turns the chosen decoding into timed segments, with words if the request wants them.

        `prefix_tokens` is the text of the result before, if that was `interrupted`.
        """

    def no_speech_probe(self, prompt: Sequence[int]) -> Probe | None:
        """Returns where to read the probability that there is no speech."""
        return None

    def may_be_silent(self, decoded: DecodingResult) -> bool:
        """True if the text is to be dropped, unless it is likely and the VAD finds speech."""
        return decoded.no_speech

    def retries_in_halves(self, window: Window) -> bool:
        """True if bad text is better mended by cutting its window in two than by sampling."""
        return False

    def text_only(self, tokens: Sequence[int], logprobs: Sequence[float]) -> ScoredTokens:
        text, control = self.options.spec.text_token_ids, self.options.spec.control_token_ids
        kept = [i for i, token in enumerate(tokens) if token in text and token not in control]
        return [tokens[index] for index in kept], [logprobs[index] for index in kept]

    async def decode(
        self,
        lease: ReplicaLease,
        prompt: list[int],
        params: SamplingParams,
        on_text: Callable[[list[int], list[float]], None] | None = None,
        prefix: Prefix | None = None,
    ) -> DecodingResult:
        """Decodes once, and judges the result. A `prefix` is part of that, and of its limits."""
        tokens, logprobs = (list(prefix.tokens), list(prefix.logprobs)) if prefix else ([], [])
        given, prefix_logprob = prompt + tokens, sum(logprobs)
        if tokens:
            params = copy.deepcopy(params)
            params.max_new_tokens = max(1, params.max_new_tokens - len(tokens))
            params.min_new_tokens = max(0, params.min_new_tokens - len(tokens))
        finish = Finish()
        async for response in lease.decode(given, params, probe=self.no_speech_probe(given)):
            tokens += response.tokens
            logprobs += response.logprobs
            finish = response.finish
            if on_text:
                on_text(*self.text_only(response.tokens, response.logprobs))
        text = decode_text(self.tokenizer, self.text_only(tokens, logprobs)[0]).strip().encode()
        avg_logprob = (prefix_logprob + finish.sum_logprob) / max(1, len(tokens) + finish.stopped)
        compression_ratio = len(text) / len(zlib.compress(text))
        thresholds = self.options.thresholds
        return DecodingResult(
            prompt=prompt,
            tokens=tokens,
            logprobs=logprobs,
            stopped=finish.stopped,
            temperature=params.temperature,
            avg_logprob=avg_logprob,
            compression_ratio=compression_ratio,
            no_speech_prob=finish.probe_probability,
            repeats=compression_ratio > thresholds.compression_ratio,
            unsure=avg_logprob < thresholds.logprob,
            no_speech=finish.probe_probability > thresholds.no_speech,
        )

    async def align(
        self,
        lease: ReplicaLease,
        window: Window,
        prompt: list[int],
        segments: list[TokenSegment],
        seconds: float,
    ) -> list[TokenSegment]:
        """Times the words, which lie in the first `seconds`, and splits segments at long pauses."""
        tokens = [token for segment in segments for token in segment.tokens]
        alignment = await lease.align(prompt, tokens, max(1, self.position(seconds)))
        step, speech = self.options.spec.seconds_per_position, window.speech or ()
        times = [min(seconds, frame * step) for frame in alignment.frames]
        grouped = [group_words(self.tokenizer, segment.tokens) for segment in segments]
        words = [word for group in grouped for word in group]
        timed = iter(tighten(time_words(words, times, alignment.probabilities), speech))
        pauses = long_pauses(speech) if self.options.timestamps else []
        return [
            part
            for segment, group in zip(segments, grouped, strict=True)
            for part in split_at_pauses(segment, [next(timed) for _ in group], pauses)
        ]

    def position(self, seconds: float) -> int:
        """Returns the encoder position at a time."""
        return math.floor(seconds / self.options.spec.seconds_per_position + 1e-6)
