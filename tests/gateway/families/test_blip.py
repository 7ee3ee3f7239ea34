"""Prompts on their way in, and captions on their way out. No model runs."""

import pytest

from model_runtime.checkpoint import open_checkpoint
from slotstream.errors import SlotstreamError
from slotstream.gateway.families.blip import BlipAdapter
from slotstream.gateway.models import ServedModel
from slotstream.gateway.vision import CaptionDraft
from slotstream_protos.internal.decoder_pb2 import DecodeResponse, Finish
from slotstream_protos.v1.vision_pb2 import CaptionOptions


@pytest.fixture(scope="module")
def model():
    checkpoint = open_checkpoint("Salesforce/blip-image-captioning-large", weights=False)
    return ServedModel("blip", checkpoint.spec, checkpoint.tokenizer)


def read_prompt(model, text, **decoding):
    return BlipAdapter(model, CaptionOptions(prompts=[text], decoding=decoding)).prompts[0]


def write(model, text, prompt="", step=1, **options):
    """The caption that comes of the tokens of `text`, when they arrive `step` at a time."""
    tokens = model.tokenizer.encode(text, add_special_tokens=False).ids
    parts = [tokens[start : start + step] for start in range(0, len(tokens), step)]
    responses = [DecodeResponse(tokens=part, logprobs=[-1] * len(part)) for part in parts]
    responses.append(DecodeResponse(finish=Finish(stopped=True, sum_logprob=-len(tokens) - 1)))
    draft = CaptionDraft(BlipAdapter(model, CaptionOptions(prompts=[prompt], **options)), 0)
    deltas = [delta for response in responses if (delta := draft.add(response))]
    assert "".join(delta.text for delta in deltas) == draft.segment.text
    assert [token for delta in deltas for token in delta.token_ids] == tokens
    assert draft.segment.avg_logprob == -1
    return draft.segment.text


@pytest.mark.parametrize("step", [1, 3])
@pytest.mark.parametrize(
    "text",
    [
        "anna's t-shirt",
        "a toilet, a sink, and a giraffe.",
        "the dogs' bowls aren't full",
        "a sign that says 'no parking' at 5 o'clock",
        "a mug with 'cats' on it",
        'a poster titled "the end" (1999)',
        "a $3.50 ticket for 10:30, 50% off, row 3, 4 or 1,000",
        "a black/white flag of the u.s. army",
        "salt & pepper of the girls'",
    ],
)
def test_captions_are_spaced_as_a_person_writes(model, text, step):
    assert write(model, text, step=step) == text


@pytest.mark.parametrize(
    ("prompt", "continuation", "caption"),
    [
        ("a photograph of", "a cup", "a photograph of a cup"),
        ("  A Café in 東京\n", "at night", "A Café in 東京 at night"),
        ("this is Anna", "'s cup", "this is Anna's cup"),
        ("a sign that says '", "stop'", "a sign that says 'stop'"),
        ("a t-", "shirt", "a t-shirt"),
        ("a cup", "", "a cup"),
        (" ", "a cup", "a cup"),
    ],
)
def test_a_caption_begins_with_its_prompt_as_it_was_typed(model, prompt, continuation, caption):
    assert write(model, continuation, prompt) == caption


@pytest.mark.parametrize("step", [1, 3])
@pytest.mark.parametrize(
    ("prompt", "continuation", "sentence"),
    [
        ("", "there is a cat on a bed", "A cat on a bed."),
        ("", "there are two dogs, one asleep", "Two dogs, one asleep."),
        ("", "there's an image of a map", "A map."),
        ("", "this is a picture of a bus.", "A bus."),
        ("", "there is a picture of a dog on the wall", "A picture of a dog on the wall."),
        (
            "",
            "thermometer in a room where there is snow",
            "Thermometer in a room where there is snow.",
        ),
        ("", "this island at night", "This island at night."),
        ("", "a sign that says 'stop!'", "A sign that says 'stop!'"),
        ("", "'open' sign, a door,", "'Open' sign, a door."),
        ("", "3 t-shirts", "3 t-shirts."),
        ("", "there is", ""),
        ("a photograph of", "a cup", "A photograph of a cup."),
        ("This is Anna", "'s cup", "Anna's cup."),
    ],
)
def test_alt_text_is_a_sentence_without_an_empty_opening(
    model, prompt, continuation, sentence, step
):
    assert write(model, continuation, prompt, step, alt_text=True) == sentence


def test_alt_text_suppresses_the_invented_word(model):
    [prompt] = BlipAdapter(model, CaptionOptions(alt_text=True)).prompts
    by_hand = read_prompt(model, "", suppress_words=["arafed"]).params.suppressed
    assert prompt.params.suppressed
    assert all(phrase in by_hand for phrase in prompt.params.suppressed)


def test_unknown_tokens_leave_no_text(model):
    assert write(model, "a \N{SNOWMAN} cup") == "a cup"


def test_a_prompt_is_the_start_token_and_its_own_tokens(model):
    assert read_prompt(model, "A photo of").tokens == [30522, 1037, 6302, 1997]
    assert model.spec.eos_token_id not in read_prompt(model, "a [SEP] b").tokens


def test_the_token_limit_leaves_room_for_the_minimum_and_fits_the_model(model):
    assert read_prompt(model, "").params.max_new_tokens == 64
    assert read_prompt(model, "", min_new_tokens=100).params.max_new_tokens == 164
    assert read_prompt(model, "a " * 510, max_new_tokens=20).params.max_new_tokens == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prompts": ["a " * 511]}, "511 tokens leaves no room"),
        ({"prompts": ["a " * 500], "decoding": {"min_new_tokens": 20}}, "no room for 20 more"),
        ({"prompts": ["a" * 10_001]}, "the limit is 10000"),
        ({"prompts": ["a"] * 65}, "the limit is 64"),
        ({"decoding": {"num_beams": 17}}, "num_beams must be from 1 to 16"),
    ],
)
def test_options_past_a_limit_are_refused(model, options, cause):
    with pytest.raises(SlotstreamError, match=cause):
        BlipAdapter(model, CaptionOptions(**options))
