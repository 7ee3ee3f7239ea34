"""Builds the tokens that a window's decoding starts from."""

from collections.abc import Sequence

from tokenizers import Tokenizer

from model_runtime.families.whisper import WhisperSpec
from slotstream.errors import invalid
from slotstream.gateway.text.detokenizer import encode_text
from slotstream_protos.internal.decoder_pb2 import SamplingParams

# More than fits in any prompt. The rest is not worth tokenising.
_MAX_CHARACTERS = 8_000


class Prompts:
    """A prompt is: <|startofprev|>, hotwords, earlier text, then the start sequence."""

    def __init__(
        self,
        spec: WhisperSpec,
        tokenizer: Tokenizer,
        params: SamplingParams,
        *,
        translate: bool,
        prompt: str,
        hotwords: Sequence[str],
    ) -> None:
        self._spec = spec
        self._task = spec.translate_token if translate else spec.transcribe_token
        # Whisper was trained with at most half of its positions given to earlier text.
        free = spec.max_target_positions - len(self.start("en", timestamps=params.timestamps))
        wanted = max(params.max_new_tokens, params.min_new_tokens)
        if wanted > free:
            raise invalid(f"this model can make at most {free} new tokens in a window")
        self._room = max(0, min(spec.max_target_positions // 2, free - wanted) - 1)

        words = ", ".join(word.strip() for word in hotwords if word.strip())
        self._hotwords = self._encode(tokenizer, words and words[:_MAX_CHARACTERS] + ".")
        if len(self._hotwords) > self._room:
            raise invalid(
                f"the hotwords take more than the {self._room} tokens that fit; give fewer"
            )
        self._room -= len(self._hotwords)

        self.prompt = self._encode(tokenizer, prompt[-_MAX_CHARACTERS:])
        self.warnings = []
        if len(self.prompt) > self._room:
            self.warnings.append(f"the prompt is too long; its last {self._room} tokens were used")

    def start(self, language: str, *, timestamps: bool) -> list[int]:
        tokens = [self._spec.decoder_start_token_id]
        if self._spec.languages:
            tokens += [self._spec.languages[language], self._task]
        return tokens if timestamps else [*tokens, self._spec.timestamps.off]

    def context(self, earlier: Sequence[int]) -> list[int]:
        """What comes before the start sequence."""
        tokens = [*self._hotwords, *self.trim(earlier)]
        return [self._spec.previous_token, *tokens] if tokens else []

    def trim(self, earlier: Sequence[int]) -> list[int]:
        """The end of earlier text, as much of it as fits."""
        return list(earlier[max(0, len(earlier) - self._room) :])

    def _encode(self, tokenizer: Tokenizer, text: str) -> list[int]:
        text = " ".join(text.split())
        return encode_text(tokenizer, " " + text) if text else []
