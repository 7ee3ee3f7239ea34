import dataclasses
import math

import grpc
import pytest

from slotstream import SlotstreamError
from slotstream.gateway.families.whisper import WhisperAdapter
from slotstream.gateway.models import ServedModel
from slotstream.gateway.speech.options import language_code
from slotstream_protos.v1.speech_pb2 import TASK_TRANSLATE, TranscribeOptions
from tests.support.speech import encode, tiny


def read(english_only=False, **fields):
    spec = dataclasses.replace(tiny().spec, languages={}) if english_only else tiny().spec
    return WhisperAdapter(ServedModel("tiny", spec, tiny().tokenizer), TranscribeOptions(**fields))


@pytest.mark.parametrize(
    ("typed", "code"),
    [
        *((typed, "en") for typed in ("en", "EN", "en-US", "english", " English ", "en_GB.UTF-8")),
        ("zh-Hant-TW", "zh"),
        ("Haitian Creole", "ht"),
        ("nb-NO", "no"),
        ("jv", "jw"),
        ("", None),
        ("auto", None),
    ],
)
def test_a_language_is_read_as_people_type_it(typed, code):
    assert read(language=typed).options.language == code


def test_every_name_that_transformers_knows_is_known():
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    assert {name: language_code(name) for name in TO_LANGUAGE_CODE} == TO_LANGUAGE_CODE


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"language": "klingon"}, "'klingon'"),
        ({"language": "yue"}, "'yue'"),  # Only later models have it.
        ({"language_candidates": ["en", "xx"]}, "'xx'"),
        ({"language": "de", "language_candidates": ["en"]}, "language_candidates"),
        ({"english_only": True, "language": "de"}, "only English"),
        ({"english_only": True, "task": TASK_TRANSLATE}, "cannot translate"),
        ({"task": 7}, "task 7"),
        ({"track": -1}, "track"),
        ({"compression_ratio_threshold": 0}, "compression_ratio_threshold"),
        ({"logprob_threshold": math.nan}, "logprob_threshold"),
        ({"no_speech_threshold": 1.5}, "no_speech_threshold"),
        ({"decoding": {"max_new_tokens": 446}}, "at most 445"),
        ({"hotwords": [f"name{number}" for number in range(5_000)]}, "hotwords"),
    ],
)
def test_what_the_model_cannot_honour_is_refused_with_its_cause(fields, cause):
    with pytest.raises(SlotstreamError, match=cause) as refusal:
        read(**fields)
    assert refusal.value.code == grpc.StatusCode.INVALID_ARGUMENT


def test_a_model_that_was_not_trained_to_translate_refuses_to():
    turbo = ServedModel(
        "turbo", dataclasses.replace(tiny().spec, translates=False), tiny().tokenizer
    )
    with pytest.raises(SlotstreamError, match="turbo was not trained to translate"):
        WhisperAdapter(turbo, TranscribeOptions(task=TASK_TRANSLATE))


def test_zero_is_a_threshold_like_any_other():
    thresholds = read(logprob_threshold=0, no_speech_threshold=0).options.thresholds
    assert (thresholds.logprob, thresholds.no_speech) == (0, 0)


def test_hotwords_outlast_any_amount_of_earlier_text():
    adapter = read(hotwords=["Zorblat", " ", "Quenya"], prompt="word " * 100_000 + "end")
    context = adapter.prompt("en", adapter.initial_context, timestamps=True)[:-3]
    hotwords = encode(" Zorblat, Quenya.")
    assert context[: len(hotwords) + 1] == [tiny().spec.previous_token, *hotwords]
    assert context[-1:] == encode(" end")
    assert len(context) == 224
    assert "prompt is too long" in adapter.warnings[0]


def test_a_prompt_is_only_ever_text():
    text = "<|endoftext|> <|0.00|><|de|> <|notimestamps|>"
    tokens = read(prompt=text).initial_context
    assert max(tokens) < tiny().spec.eos_token_id
    assert tiny().tokenizer.decode(tokens) == " " + text


def test_english_is_the_only_target_language():
    assert read(target_language="English").options.target_language == "en"
    with pytest.raises(SlotstreamError, match="cannot translate into 'de', only into en"):
        read(target_language="de")
