"""Canary's encoder against transformers' whole way from samples to tokens."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from benchmarks import random_models
from benchmarks.oracle import Oracle
from benchmarks.rig import Rig
from decoder_svc import alignment
from decoder_svc.jobs import align_job
from encoder_svc.layers import EncoderInput
from model_runtime.checkpoint import open_checkpoint
from model_runtime.config import InvalidInput, StartupError
from tests.support import media
from tests.support.decoding import make_jobs

# Of 33, 34, 320 and 121 frames: each convolution meets an odd length and an even one.
SAMPLES = (5_399, 5_440, 51_200, 19_400)


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    return Rig(random_models.canary_toy(tmp_path_factory.mktemp("toy")))


@pytest.fixture(scope="module")
def clips(rig):
    windows = (random_models.random_media(rig.spec, seed, 4) for seed in range(4))
    return [np.frombuffer(w, np.float32)[:n].copy() for w, n in zip(windows, SAMPLES, strict=True)]


def features(clips):
    extractor = transformers.ParakeetFeatureExtractor(feature_size=128)
    return extractor(clips, sampling_rate=16_000, return_tensors="pt")


def inputs(clips):
    return [EncoderInput(clip.tobytes()) for clip in clips]


def forward(rig, clips):
    padded = torch.nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, clips)), batch_first=True)
    return rig.encoder.forward(padded.view(torch.uint8), torch.tensor([c.nbytes for c in clips]))


def assert_transformers_tokens(rig, model, clips, requests):
    """`requests` are (prompt, options), and each is made of every clip."""
    expected = []
    for prompt, options in requests:
        ids = torch.tensor([prompt] * len(clips))
        output = model.generate(
            **features(clips), decoder_input_ids=ids, decoder_start_token_id=prompt[0], **options
        )
        rows = ([*row, rig.spec.eos_token_id] for row in output[:, len(prompt) :].tolist())
        expected += [row[: row.index(rig.spec.eos_token_id)] for row in rows]
    slots = range(len(clips))
    mixed = [(slot, *request) for request in requests for slot in slots]
    for slot, clip in enumerate(clips):
        rig.encode(clip.tobytes(), slot)
    assert [rig.run(job)[0] for job in make_jobs(rig, mixed)] == expected
    rig.kv_cache.cross_kv.fill_(torch.nan)
    rig.encode_batch(inputs(clips), slots)
    assert rig.run(*make_jobs(rig, mixed), gap=2) == expected
    return expected


def test_tokens_are_transformers_alone_and_in_a_batch_of_mixed_lengths(rig, clips):
    prompt, limit = rig.spec.prompt("de", "en"), {"max_new_tokens": 8}
    requests = [(prompt, limit), (prompt, limit | {"num_beams": 3})]
    texts = assert_transformers_tokens(rig, Oracle(rig.checkpoint).model, clips, requests)
    assert len(set(map(tuple, texts[:4]))) > 1


@pytest.mark.slow
def test_the_real_weights_give_transformers_tokens():
    rig = Rig("nvidia/canary-1b-v2", slots=2, self_slots=12)
    spec, limit = rig.spec, {"max_new_tokens": 40}
    requests = [
        (spec.prompt("en", "en"), limit),
        (spec.prompt("en", "de"), limit | {"num_beams": 4}),
        (spec.prompt("en", "en")[1:], limit),  # as transformers' template has it
    ]
    clips = [media.clip_a(), media.clip_b()[: -media.RATE // 2]]
    texts = assert_transformers_tokens(rig, Oracle(rig.checkpoint).model, clips, requests)
    assert rig.checkpoint.tokenizer.decode(texts[0]) == media.TEXT_A


@torch.no_grad()
def test_hidden_states_and_time_maps_are_transformers(rig, clips):
    model = Oracle(rig.checkpoint).model
    model.set_attn_implementation("eager")
    theirs = model.model.encoder(**features(clips), output_attentions=True)
    maps = sum(theirs.attentions[i][:, head] for i, head in rig.spec.time_map_heads) / 2
    ours = forward(rig, clips)
    rig.encoder.write(ours, torch.tensor([3, 2, 0, 1]))
    lengths = [rig.encoder.measure(window).length for window in inputs(clips)]
    assert lengths == theirs.attention_mask.sum(dim=1).tolist() == [5, 5, 40, 16]
    for i, (slot, n) in enumerate(zip([3, 2, 0, 1], lengths, strict=True)):
        expected = theirs.last_hidden_state[i, :n]
        torch.testing.assert_close(ours.hidden_states[i, :n], expected, atol=2e-4, rtol=0)
        kept = rig.kv_cache.read_time_map(rig.spec, slot, n)
        torch.testing.assert_close(kept, maps[i, :n, :n], atol=1e-3, rtol=0)


def test_alignment_follows_the_time_map(rig, clips):
    def attended():
        job = align_job(rig.spec, rig.lease(0, [0]), rig.spec.prompt("en", "en"), [110, 111], 30)
        rig.run(job)
        assert len(alignment.align(job.chunks)[0]) == 3
        return job.chunks[0].weights

    rig.encode(clips[2].tobytes(), 0)
    rig.kv_cache.write_time_maps(rig.spec, torch.tensor([0]), torch.eye(40)[None])
    in_place = attended()
    rig.kv_cache.write_time_maps(rig.spec, torch.tensor([0]), torch.eye(40).roll(5, dims=1)[None])
    torch.testing.assert_close(attended()[..., 5:], in_place[..., :25])


def test_a_window_of_nans_does_not_reach_its_neighbour(rig, clips):
    alone = forward(rig, clips[3:]).hidden_states[0]
    together = forward(rig, [clips[3], clips[2] * np.nan]).hidden_states[0]
    torch.testing.assert_close(together[: len(alone)], alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_the_shortest_and_the_longest_window_fit_a_slot(rig, precision):
    rig = Rig(rig.checkpoint.folder.path, precision=precision)
    for samples, length in [(0, 1), (319, 1), (480_000, 375)]:
        rig.encode(bytes(4 * samples), 0)
        job = rig.job(rig.lease(0, [0]), rig.spec.prompt("en", "en"), max_new_tokens=1)
        rig.run(job)
        assert (job.lease.cross_length, job.error) == (length, None)
        rows = rig.kv_cache.read_time_map(rig.spec, 0, length).sum(dim=1)
        assert rows.tolist() == pytest.approx([1] * length, abs=0.01)
    with pytest.raises(InvalidInput, match="30 s"):
        rig.encoder.measure(EncoderInput(bytes(4 * 480_001)))


@pytest.mark.parametrize(
    ("part", "change", "named"),
    [
        ("encoder_config", {"scale_input": True}, "scale_input"),
        ("decoder_config", {"hidden_act": "gelu"}, "hidden_act"),
        ("decoder_config", {"num_key_value_heads": 1}, "as wide as hidden_size"),
    ],
)
def test_a_variant_that_we_would_run_wrongly_is_refused(rig, tmp_path, part, change, named):
    shutil.copytree(rig.checkpoint.folder.path, tmp_path, dirs_exist_ok=True)
    config = rig.checkpoint.folder.json("config.json")
    (tmp_path / "config.json").write_text(json.dumps(config | {part: config[part] | change}))
    with pytest.raises(StartupError, match=named):
        open_checkpoint(str(tmp_path))
