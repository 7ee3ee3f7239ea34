"""Captions through gRPC. BLIP-large is slow, so nearly all of them are of one photograph."""

import functools
import shutil

import grpc
import pytest
import torch
from PIL import ExifTags, Image

from model_runtime.checkpoint import open_checkpoint
from slotstream import Client, Done, Retract, Segment, SlotstreamError, Started, TextDelta
from slotstream.settings import ModelEntry
from tests.support.media import PHOTO, SPEECH, image_bytes, photo
from tests.support.stack import BLIP

PROMPTS = ["a photograph of", "a photograph of a red", "", "on the table"]


@pytest.fixture(scope="module")
def generate():
    """transformers' new tokens for the photograph."""
    from transformers import AutoTokenizer, BlipForConditionalGeneration, BlipImageProcessorPil

    model = BlipForConditionalGeneration.from_pretrained(BLIP.source)
    tokenizer = AutoTokenizer.from_pretrained(BLIP.source)
    pixels = BlipImageProcessorPil.from_pretrained(BLIP.source)(photo(), return_tensors="pt")
    with torch.no_grad():
        encoded = model.vision_model(**pixels)
    model.vision_model.forward = lambda **_: encoded

    @functools.cache
    def generate(prompt="", **options):
        text = tokenizer(prompt, return_tensors="pt").input_ids
        tokens = model.generate(**pixels, input_ids=text, max_new_tokens=64, **options)[0].tolist()
        return tokens[text.shape[1] - 1 : tokens.index(tokenizer.sep_token_id)]

    return generate


def standing_text(events):
    """The deltas that were not retracted, by window."""
    texts = {}
    for event in events:
        if isinstance(event, TextDelta):
            texts[event.window] = texts.get(event.window, "") + event.text
        elif isinstance(event, Retract):
            del texts[event.window]
    return texts


def segments(events):
    return [event for event in events if isinstance(event, Segment)]


def blip_stats(server):
    return next(replica for replica in server.wait_idle().replicas if replica.model == "blip")


def test_a_caption_equals_transformers(client, generate):
    caption = client.caption(PHOTO)
    segment = caption.captions[0]
    assert segment.tokens == generate()
    assert "a cup of coffee" in caption.text
    assert (caption.finish_reason, caption.warnings) == ("stop", [])
    assert len(segment.logprobs) == len(segment.tokens)
    assert max(segment.avg_logprob, *segment.logprobs) < 0


def test_prompts_share_one_lease_and_each_equals_transformers(server, client, generate):
    client.evict(idle=True)  # Or else the image may be cached, and need no pass at all.
    before = blip_stats(server)
    events = list(client.caption_stream(PHOTO, prompt=PROMPTS))
    after = blip_stats(server)
    assert (type(events[0]), type(events[-1])) == (Started, Done)
    assert [segment.tokens for segment in segments(events)] == list(map(generate, PROMPTS))
    assert standing_text(events) == {segment.window: segment.text for segment in segments(events)}
    assert all(map(str.startswith, (segment.text for segment in segments(events)), PROMPTS))
    assert after.cache.leases == before.cache.leases + 1
    assert after.encoder.windows == before.encoder.windows + 1


def test_beams_equal_transformers(client, generate):
    captions = client.caption(PHOTO, prompt=PROMPTS[:2], num_beams=3).captions
    assert [c.tokens for c in captions] == [generate(p, num_beams=3) for p in PROMPTS[:2]]


def test_a_caption_that_is_cut_says_so(client, generate):
    caption = client.caption(PHOTO, max_new_tokens=3)
    assert caption.captions[0].tokens == generate()[:3]
    assert caption.finish_reason == "length"
    assert caption.warnings == ["the caption was cut after 3 tokens, at max_new_tokens"]


def test_a_sideways_photograph_is_the_same_image_to_the_model(server, client):
    upright = client.caption(PHOTO, max_new_tokens=8).text
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    sideways = image_bytes(photo().transpose(Image.Transpose.ROTATE_90), exif=exif)
    encoded = blip_stats(server).encoder.windows
    assert client.caption(sideways, max_new_tokens=8).text == upright
    assert blip_stats(server).encoder.windows == encoded


def test_a_suppressed_word_is_not_said(client):
    assert "coffee" not in client.caption(PHOTO, suppress_words=["Coffee"]).text


def test_suppressing_arafed_gives_a_caption_without_any_form_of_it(client, eval_data):
    boat = eval_data / "images" / "000000204805.jpg"
    assert client.caption(boat).text.startswith("arafed boat")
    caption = client.caption(boat, suppress_words=["arafed"])
    assert caption.text == "there are many people standing on the back of a boat"


def test_alt_text_is_a_sentence_whole_and_streamed(client):
    events = list(client.caption_stream(PHOTO, alt_text=True))
    [caption] = segments(events)
    assert caption.text.startswith("A cup of coffee") and caption.text.endswith(".")
    assert standing_text(events) == {0: caption.text}


def test_what_is_not_an_image_is_refused_and_holds_no_slot(server, client):
    with pytest.raises(SlotstreamError, match="an audio or video recording") as raised:
        client.caption(SPEECH)
    assert raised.value.code == grpc.StatusCode.INVALID_ARGUMENT
    server.wait_idle()


@pytest.fixture(scope="module")
def small(stack, tmp_path_factory):
    """A BLIP of random weights that costs next to nothing, with room for 4 sequences."""
    from transformers import BlipConfig, BlipForConditionalGeneration

    folder = tmp_path_factory.mktemp("blip")
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    shape |= {"num_attention_heads": 1, "initializer_range": 0.5}
    torch.manual_seed(0)
    config = BlipConfig(text_config=shape, vision_config=shape | {"image_size": 32})
    BlipForConditionalGeneration(config).save_pretrained(folder)
    source = open_checkpoint(BLIP.source, weights=False).folder.path
    shutil.copyfile(source / "tokenizer.json", folder / "tokenizer.json")
    model = ModelEntry(name="small", source=str(folder), slots=2, self_slots=4)
    yield model
    for number in 0, 1:
        stack.replica(model, number).stop()


def test_more_prompts_than_sequences_take_turns_on_one_lease(stack, small):
    prompts = [*PROMPTS, "the last"]
    options = {"num_beams": 2, "max_new_tokens": 5}
    with stack.gateway([small], reuse=False) as server, Client(server.address) as client:
        alone = [client.caption(PHOTO, prompt=prompt, **options).text for prompt in prompts]
        before = server.wait_idle().replicas[0]
        together = client.caption(PHOTO, prompt=prompts, **options)
        after = server.wait_idle().replicas[0]
    assert [caption.text for caption in together.captions] == alone
    assert together.warnings[4] == "caption 5 was cut after 5 tokens, at max_new_tokens"
    assert after.cache.leases == before.cache.leases + 1
    assert after.encoder.windows == before.encoder.windows + 1


def test_only_unfinished_captions_run_again_when_their_replica_is_lost(stack, small):
    first, second = stack.replica(small), stack.replica(small, 1)
    # The first prompt leaves room for one token, and the second for hundreds.
    options = {"prompt": ["a " * 510, "the"], "max_new_tokens": 200}
    with stack.gateway([small], [first]) as server, Client(server.address) as client:
        events = []
        for event in client.caption_stream(PHOTO, **options):
            events.append(event)
            if segments(events) and 1 in standing_text(events) and not first.stopped:
                server.publish([second.record])
                first.stop()
        unbroken = client.caption(PHOTO, **options).captions
        assert server.wait_idle().gateways[0].retries == 1
    assert [event for event in events if isinstance(event, Retract)] == [Retract(1, 0, "revised")]
    assert [segment.text for segment in segments(events)] == [c.text for c in unbroken]
    assert standing_text(events) == {segment.window: segment.text for segment in segments(events)}
