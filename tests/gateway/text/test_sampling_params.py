import dataclasses
import math

import grpc
import pytest

from slotstream.errors import SlotstreamError
from slotstream.gateway.models import ModelRegistry
from slotstream.gateway.text.sampling_params import read_sampling_params
from slotstream.settings import Settings
from slotstream_protos.v1.decoding_pb2 import Decoding


@pytest.fixture(scope="module")
def tiny():
    return ModelRegistry(Settings(models="openai/whisper-tiny")).find("", "speech")


def test_zero_differs_from_unset(tiny):
    params = read_sampling_params(tiny, Decoding(length_penalty=0, seed=0, num_beams=3))
    given = {field.name: value for field, value in params.ListFields()}
    assert given == {"length_penalty": 0, "seed": 0, "num_beams": 3}


def test_sampling_without_a_seed_gets_a_new_one_each_time(tiny):
    assert len({read_sampling_params(tiny, Decoding(temperature=1)).seed for _ in range(3)}) == 3
    assert read_sampling_params(tiny, Decoding(temperature=1, seed=0)).seed == 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"num_beams": 0}, "num_beams must be from 1 to 16"),
        ({"max_new_tokens": 448}, "from 1 to 447"),
        ({"min_new_tokens": 5, "max_new_tokens": 4}, "above max_new_tokens"),
        ({"temperature": -0.1}, "temperature"),
        ({"temperature": math.inf}, "temperature"),
        ({"temperature": 0.5, "num_beams": 2}, "beam search does not sample"),
        ({"top_k": 65}, "from 1 to 64"),
        ({"top_p": 0}, "above 0"),
        ({"repetition_penalty": 0}, "above 0"),
        ({"no_repeat_ngram_size": 9}, "from 0 to 8"),
        ({"suppress_words": ["a b c d e f g h i"]}, "the limit is 8"),
        ({"suppress_words": [f"zq{n}x" for n in range(20)]}, "the limit is 64"),
        ({"suppress_words": map(str, range(5_000))}, "5000 different words"),
        *(
            ({name: math.nan}, name)
            for name in ("temperature", "top_p", "repetition_penalty", "length_penalty")
        ),
    ],
)
def test_an_option_out_of_range_is_refused_with_its_limit(tiny, options, words):
    with pytest.raises(SlotstreamError, match=words) as caught:
        read_sampling_params(tiny, Decoding(**options))
    assert caught.value.code == grpc.StatusCode.INVALID_ARGUMENT


def test_a_small_pool_lowers_the_limit_of_beams(tiny):
    small = dataclasses.replace(tiny, max_sequences=4)
    assert read_sampling_params(small, Decoding(num_beams=4)).num_beams == 4
    with pytest.raises(SlotstreamError, match="from 1 to 4"):
        read_sampling_params(small, Decoding(num_beams=5))


def test_a_word_is_suppressed_at_the_start_of_a_sentence_and_in_its_middle(tiny):
    params = read_sampling_params(tiny, Decoding(suppress_words=[" train ", ""]))
    spellings = {tiny.tokenizer.decode(phrase.tokens) for phrase in params.suppressed}
    assert spellings == {"train", " train", "Train", " Train"}


def test_a_suppressed_word_that_looks_like_a_timestamp_stays_text(tiny):
    phrases = read_sampling_params(tiny, Decoding(suppress_words=["<|0.00|>"])).suppressed
    assert {tiny.tokenizer.decode(phrase.tokens).strip() for phrase in phrases} == {"<|0.00|>"}
    assert max(max(phrase.tokens) for phrase in phrases) < tiny.spec.eos_token_id
