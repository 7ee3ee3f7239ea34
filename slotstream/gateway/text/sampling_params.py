"""Checks a request's decoding options, and turns them into SamplingParams."""

import secrets
from collections.abc import Sequence

from model_runtime.config import CANDIDATES, MAX_PHRASE_TOKENS, MAX_PHRASES
from slotstream.errors import invalid
from slotstream.gateway.models import ServedModel
from slotstream.gateway.text.detokenizer import encode_text
from slotstream_protos.internal.decoder_pb2 import Phrase, SamplingParams
from slotstream_protos.v1.decoding_pb2 import Decoding

_MAX_WORDS = 4096  # Each is tokenised up to six times.


def read_sampling_params(model: ServedModel, decoding: Decoding) -> SamplingParams:
    """Checks the options. What is unset stays unset, except the seed of a request that samples."""
    longest = model.spec.max_target_positions - 1
    ranges: dict[str, tuple[float, float]] = {
        "num_beams": (1, model.max_beams),
        "max_new_tokens": (1, longest),
        "min_new_tokens": (0, longest),
        "temperature": (0, 100),
        "top_k": (1, CANDIDATES),
        "top_p": (0, 1),
        "repetition_penalty": (0, 100),
        "no_repeat_ngram_size": (0, MAX_PHRASE_TOKENS),
        "length_penalty": (-10, 10),
    }
    given = {field.name: value for field, value in decoding.ListFields()}
    for name, (low, high) in ranges.items():
        # Written so that NaN fails it.
        if name in given and not low <= given[name] <= high:
            limits = f"from {low} to {high} for {model.name}"
            raise invalid(f"{name} must be {limits}, not {given[name]:g}")
    for name in ("top_p", "repetition_penalty"):
        if given.get(name) == 0:
            raise invalid(f"{name} must be above 0; 1 switches it off")
    if decoding.min_new_tokens > given.get("max_new_tokens", longest):
        raise invalid("min_new_tokens must not be above max_new_tokens")
    if decoding.temperature > 0:
        if decoding.num_beams > 1:
            raise invalid("beam search does not sample: set either num_beams or a temperature")
        given.setdefault("seed", secrets.randbits(63))
    return SamplingParams(suppressed=_phrases(model, given.pop("suppress_words", ())), **given)


def _phrases(model: ServedModel, words: Sequence[str]) -> list[Phrase]:
    """Returns each word's spellings: its tokens differ at a sentence's start and in its middle."""
    distinct = dict.fromkeys(filter(None, map(str.strip, words)))
    if (count := len(distinct)) > _MAX_WORDS:
        raise invalid(f"suppress_words has {count} different words, and the limit is {_MAX_WORDS}")
    phrases: set[tuple[int, ...]] = set()
    for word in distinct:
        for cased in {word, word.lower(), word.capitalize()}:
            for text in (cased, " " + cased):
                tokens = encode_text(model.tokenizer, text)
                if len(tokens) > MAX_PHRASE_TOKENS:
                    raise invalid(
                        f"the suppressed word {word[:100]!r} is {len(tokens)} tokens long, "
                        f"and the limit is {MAX_PHRASE_TOKENS}"
                    )
                phrases.add(tuple(tokens))
    long = sum(len(tokens) > 1 for tokens in phrases)
    if long > MAX_PHRASES:
        raise invalid(
            f"suppress_words has {long} spellings of more than one token (up to 6 for each word), "
            f"and the limit is {MAX_PHRASES}"
        )
    return [Phrase(tokens=tokens) for tokens in sorted(phrases) if tokens]
