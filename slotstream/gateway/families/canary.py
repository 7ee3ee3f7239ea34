"""Canary's prompts, and its segments: it has no timestamp tokens, so alignment gives all times."""

import copy
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tokenizers import Tokenizer, decoders

from model_runtime.families.canary import CanarySpec
from slotstream.errors import invalid
from slotstream.gateway.models import ServedModel
from slotstream.gateway.replicas.lease import ReplicaLease
from slotstream.gateway.speech.adapter import DecodingResult, SpeechAdapter, WindowResult
from slotstream.gateway.speech.segments import TimedWord, TokenSegment, fit_to_speech, group_words
from slotstream.gateway.speech.windows import LONG_PAUSE, Endpointing, Window, measured
from slotstream_protos.internal.decoder_pb2 import SamplingParams
from slotstream_protos.v1.speech_pb2 import TranscribeOptions

# A window costs what it holds, so none needs to hold a long pause. Near 30 s the model often adds a
# word at the cut, and attention costs more for each second.
FILE = Endpointing(20.0, LONG_PAUSE, 0.5)
# Without the VAD, a clip that the model can take reaches it whole.
WHOLE_FILE = replace(FILE, longest=30.0)
# Short, because each provisional pass encodes the window again.
LIVE = Endpointing(10.0, 0.8, 0.2)

# Twice what fast speech takes. A loop ends there, and is caught by its compression ratio.
_TOKENS_PER_SECOND = 16
# A second of silence becomes "Thank you." Longer silence gives no text.
_INVENTED_TOKENS = 8
_SHORTEST_HALVED = 8.0  # seconds
_LONGEST_SEGMENT = 10.0  # seconds
_SENTENCE_END = re.compile(r"[.?!…]\W*$")
# Initials ("J.", "Ж.", "U.S."), a day or an ordinal ("3."), or a title.
_ABBREVIATION = re.compile(
    r"\W*(([^\W\d]\.)+|(\d\d?|Mrs?|Ms|Dr|Prof|St|Sra?|Jr|Hr|Fr|Nr|Mt|Mme)\.)"
)
_CLAUSE_END = re.compile(r"\W$")


class CanaryAdapter(SpeechAdapter):
    def __init__(self, model: ServedModel, asked: TranscribeOptions) -> None:
        super().__init__(model, asked)
        assert isinstance(model.spec, CanarySpec)
        self._name, self._spec = model.name, model.spec
        self.tokenizer = keeping_spaces(model.tokenizer)
        context = {
            "prompt": asked.prompt.strip(),
            "hotwords": "".join(asked.hotwords).strip(),
            "condition_on_previous_text": asked.condition_on_previous_text,
        }
        for option in filter(context.get, context):
            raise invalid(f"{model.name} was not trained to read earlier text; unset {option}")
        if asked.HasField("no_speech_threshold"):
            raise invalid(f"{model.name} has no no-speech probability; unset no_speech_threshold")
        if self.options.language and (problem := self._untrained_pair(self.options.language)):
            raise invalid(problem)
        self._free = self._spec.max_target_positions - len(self._spec.prompt("en", "en"))
        if max(self.options.params.max_new_tokens, self.options.params.min_new_tokens) > self._free:
            raise invalid(f"this model can make at most {self._free} new tokens in a window")

    def endpointing(self, *, live: bool) -> Endpointing:
        return LIVE if live else FILE if self.options.vad else WHOLE_FILE

    def language_prompt(self) -> list[int]:
        return list(self._spec.start_tokens)

    def prompt(
        self, language: str, context: Sequence[int] | None, *, timestamps: bool
    ) -> list[int]:
        return self._spec.prompt(language, self.options.target_language or language)

    def sampling_params(self, window: Window, prompt: Sequence[int]) -> SamplingParams:
        params = copy.deepcopy(self.options.params)
        if not params.HasField("max_new_tokens"):
            usual = min(round(_TOKENS_PER_SECOND * (window.seconds + 1)), self._free)
            params.max_new_tokens = max(usual, params.min_new_tokens)
        return params

    def may_be_silent(self, decoded: DecodingResult) -> bool:
        return decoded.unsure or len(decoded.tokens) <= _INVENTED_TOKENS

    def retries_in_halves(self, window: Window) -> bool:
        # Now and then the encoder loses a whole long window, and no temperature brings it back.
        return window.seconds > _SHORTEST_HALVED

    async def make_segments(
        self,
        lease: ReplicaLease,
        window: Window,
        language: str,
        decoded: DecodingResult,
        prefix_tokens: list[int],
    ) -> WindowResult:
        tokens, logprobs = self.text_only(decoded.tokens, decoded.logprobs)
        words = group_words(self.tokenizer, tokens)
        if not any(word.text.strip() for word in words):
            return WindowResult(window, decoded, cut_short=not decoded.stopped)
        if (problem := self._untrained_pair(language)) and problem not in self.warnings:
            self.warnings.append(problem)
        whole = TokenSegment(0.0, window.seconds, tokens, logprobs)
        segments = [fit_to_speech(whole, window.speech or ())]
        divisible = bool(_sentence_starts(words)) or window.seconds > _LONGEST_SEGMENT
        cuts = self.options.timestamps and divisible
        # Without the VAD, a window may hold a long pause.
        if cuts or self.options.word_timestamps or not self.options.vad:
            window = await measured(window)
            prompt = self.prompt(language, None, timestamps=False)
            segments = await self.align(lease, window, prompt, [whole], window.seconds)
        if cuts:
            segments = [part for segment in segments for part in split_at_punctuation(segment)]
        return WindowResult(window, decoded, segments, cut_short=not decoded.stopped)

    def _untrained_pair(self, source: str) -> str | None:
        target = self.options.target_language or source
        if source == target or "en" in (source, target):
            return None
        return f"{self._name} translates only from or into English, not from {source} into {target}"


def split_at_punctuation(segment: TokenSegment) -> Iterator[TokenSegment]:
    """Gives a segment for each sentence of its timed words, and several for a long one."""
    first = 0
    for begin, end in itertools.pairwise([0, *_sentence_starts(segment.words), len(segment.words)]):
        for words in _split_long(segment.words[begin:end]):
            last = first + sum(word.token_count for word in words)
            tokens, logprobs = segment.tokens[first:last], segment.logprobs[first:last]
            yield TokenSegment(words[0].start, words[-1].end, tokens, logprobs, words=words)
            first = last


def _sentence_starts(words: Sequence[TimedWord]) -> list[int]:
    """Returns the index of the first word of each sentence but the first."""
    pairs = enumerate(itertools.pairwise(word.text.strip() for word in words), 1)
    return [
        index
        for index, (before, word) in pairs
        if _SENTENCE_END.search(before)
        and not (_ABBREVIATION.fullmatch(before) or word[:1].islower())
    ]


def _split_long(words: tuple[TimedWord, ...]) -> list[tuple[TimedWord, ...]]:
    """Cuts in two until the parts are short: at a comma or a pause, and near the middle."""
    start, end = words[0].start, words[-1].end
    if end - start <= _LONGEST_SEGMENT or len(words) == 1:
        return [words]

    def merit(i: int) -> float:
        before, after = words[i - 1], words[i]
        off_centre = abs(start + end - 2 * after.start) / (end - start)  # 0 to 1
        return bool(_CLAUSE_END.search(before.text)) + after.start - before.end - 1.5 * off_centre

    cut = max(range(1, len(words)), key=merit)
    return _split_long(words[:cut]) + _split_long(words[cut:])


@functools.lru_cache(maxsize=8)
def keeping_spaces(tokenizer: Tokenizer) -> Tokenizer:
    """Returns a copy that decodes the first word with the space before it, like any other."""
    keeping = copy.deepcopy(tokenizer)
    keeping.decoder = decoders.Metaspace(prepend_scheme="never")
    return keeping
