"""Checks a caption request's options, and tokenises its prompts."""

import re
from dataclasses import dataclass

from model_runtime.families.blip import BlipSpec
from slotstream.errors import invalid
from slotstream.gateway.decoding import read_sampling_params
from slotstream.gateway.models import ServedModel
from slotstream_protos.internal.decoder_pb2 import Phrase, SamplingParams
from slotstream_protos.v1.vision_pb2 import CaptionOptions

MAX_PROMPTS = 64
MAX_PROMPT_CHARACTERS = 10_000
# Several times an ordinary caption, so that only one that repeats itself is cut.
DEFAULT_NEW_TOKENS = 64
# BLIP-large begins many captions with a word of its own invention.
_INVENTED_WORD = re.compile(r"araf\w*", re.IGNORECASE)


@dataclass(frozen=True)
class Prompt:
    text: str  # as it begins the caption
    tokens: list[int]  # with the start token
    params: SamplingParams


@dataclass(frozen=True)
class Options:
    spec: BlipSpec
    prompts: list[Prompt]
    beams: int


def read_options(model: ServedModel, options: CaptionOptions) -> Options:
    assert isinstance(model.spec, BlipSpec)
    if len(options.prompts) > MAX_PROMPTS:
        raise invalid(f"there are {len(options.prompts)} prompts, and the limit is {MAX_PROMPTS}")
    params = read_sampling_params(model, options.decoding)
    if not params.HasField("max_new_tokens"):
        params.max_new_tokens = params.min_new_tokens + DEFAULT_NEW_TOKENS
    if any(_INVENTED_WORD.fullmatch(word.strip()) for word in options.decoding.suppress_words):
        params.suppressed.extend(_invented_word(model))
    prompts = [_read_prompt(model, text, params) for text in options.prompts or [""]]
    return Options(model.spec, prompts, beams=max(params.num_beams, 1))


def _invented_word(model: ServedModel) -> list[Phrase]:
    """The model writes a ##raf ##ed, where the tokenizer would write ara ##fed.

    Denied that ending it takes another ("araffe", "arafly"), and denied ##raf after a first "a" it
    goes on with nonsense ("a located boat"). So the word must not even begin.
    """
    a, raf = map(model.tokenizer.token_to_id, ("a", "##raf"))
    if a is None or raf is None:
        return []
    return [Phrase(tokens=[a, raf]), Phrase(tokens=[model.spec.decoder_start_token_id, a])]


def _read_prompt(model: ServedModel, text: str, shared_params: SamplingParams) -> Prompt:
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise invalid(
            f"a prompt has {len(text)} characters, and the limit is {MAX_PROMPT_CHARACTERS}"
        )
    tokens = model.tokenizer.encode(text, add_special_tokens=False).ids
    room = model.spec.max_target_positions - 1 - len(tokens)
    needed = max(shared_params.min_new_tokens, 1)
    if room < needed:
        raise invalid(
            f"a prompt of {len(tokens)} tokens leaves no room for {needed} more: "
            f"the limit of {model.name} is {model.spec.max_target_positions - 1} "
            "for a prompt and its caption"
        )
    params = SamplingParams()
    params.CopyFrom(shared_params)
    params.max_new_tokens = min(params.max_new_tokens, room)
    return Prompt(" ".join(text.split()), [model.spec.decoder_start_token_id, *tokens], params)
