"""In float32, real checkpoints give transformers' tokens on real speech and photographs."""

import numpy as np
import pytest
from PIL import Image

from benchmarks.oracle import Oracle
from benchmarks.random_models import start_prompt
from benchmarks.rig import Rig
from model_runtime.checkpoint import open_checkpoint
from model_runtime.config import StartupError
from tests.support import media
from tests.support.decoding import expected_tokens, make_jobs


def assert_equal_alone_and_mixed(rig, oracle, windows, requests):
    encoded = oracle.encode_each(windows)
    for slot, window in enumerate(windows):
        rig.encode(window, slot)
    expected = [expected_tokens(oracle, encoded[slot], *rest) for slot, *rest in requests]
    assert [rig.run(job)[0] for job in make_jobs(rig, requests)] == expected
    assert rig.run(*make_jobs(rig, requests), gap=3) == expected
    return expected


@pytest.mark.parametrize(
    "name", ["openai/whisper-tiny", pytest.param("openai/whisper-tiny.en", marks=pytest.mark.slow)]
)
def test_whisper(name):
    try:
        open_checkpoint(name)
    except StartupError as error:
        if not name.endswith(".en"):
            raise
        pytest.skip(f"not every mirror of the hub has it: {error}")
    rig = Rig(name)
    oracle = Oracle(rig.checkpoint)
    noisy = media.speech() + media.noise(len(media.speech()) / media.RATE, level=0.05)
    windows = [clip.tobytes() for clip in (media.speech(), media.clip_a(), media.clip_b(), noisy)]
    prompt, limit = start_prompt(rig.spec), {"max_new_tokens": 60}
    earlier = rig.checkpoint.tokenizer.encode(" Trains and coffee." * 5, add_special_tokens=False)
    requests = [(slot, prompt, limit) for slot in range(4)] + [
        (3, prompt, limit | {"num_beams": 5}),
        (0, prompt[:-1], limit | {"timestamps": True}),
        (1, [rig.spec.previous_token, *earlier.ids, *prompt], limit),
        (3, prompt[:-1], limit | {"num_beams": 3, "timestamps": True}),
    ]
    expected = assert_equal_alone_and_mixed(rig, oracle, windows, requests)
    assert rig.checkpoint.tokenizer.decode(expected[1]).strip() == media.TEXT_A
    language = {"language": "en"} if rig.spec.languages else {}
    whole = oracle.model.generate(oracle.features(windows[:1]), **language)
    assert whole[0].tolist() == expected[0]


@pytest.mark.slow
def test_blip():
    rig = Rig("Salesforce/blip-image-captioning-large", slots=2, self_slots=16)
    oracle, tokenizer = Oracle(rig.checkpoint), rig.checkpoint.tokenizer
    photo = Image.open(media.PHOTO).convert("RGB")
    pictures = photo, photo.crop((0, 0, photo.width // 2, photo.height // 2))
    windows = [np.asarray(p.resize((384, 384), Image.BICUBIC)).tobytes() for p in pictures]

    def prompt(text=""):
        return [
            rig.spec.decoder_start_token_id,
            *tokenizer.encode(text, add_special_tokens=False).ids,
        ]

    limit = {"max_new_tokens": 14}
    requests = [
        (0, prompt(), limit),
        (1, prompt(), {"max_new_tokens": 6}),
        (0, prompt("a photograph of"), limit),
        (1, prompt(), limit | {"num_beams": 3}),
        (0, prompt("a"), limit | {"num_beams": 5}),
        (
            1,
            prompt("this is a very old and rather blurry picture that shows"),
            {"max_new_tokens": 5},
        ),
        (0, prompt(), {"max_new_tokens": 8, "repetition_penalty": 1.5}),
        (1, prompt("there is"), {"max_new_tokens": 3}),
    ]
    expected = assert_equal_alone_and_mixed(rig, oracle, windows, requests)
    whole = oracle.model.generate(oracle.features(windows[:1]), **limit)[0].tolist()
    assert [token for token in whole[1:] if token != rig.spec.eos_token_id] == expected[0]
