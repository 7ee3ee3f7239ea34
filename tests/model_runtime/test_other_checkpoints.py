"""Forms of checkpoint that the real test models do not have, on random weights."""

import json

import pytest
import torch
from safetensors.torch import load_file

from benchmarks import random_models
from benchmarks.oracle import Oracle
from benchmarks.rig import Rig
from model_runtime.checkpoint import open_checkpoint
from model_runtime.config import StartupError

OPTIONS = {"max_new_tokens": 10, "no_repeat_ngram_size": 1}


def rewrite(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def decode(rig, media):
    rig.encode(media, 0)
    return rig.run(rig.job(rig.lease(0, [0]), random_models.start_prompt(rig.spec), **OPTIONS))[0]


def test_weights_in_pytorchs_own_format_give_the_same_tokens(tmp_path):
    rig = Rig(random_models.blip_toy(tmp_path))
    media = random_models.random_media(rig.spec, seed=0)
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    assert decode(Rig(tmp_path), media) == decode(rig, media)


def test_an_english_only_whisper_gives_the_tokens_of_transformers_generate(tmp_path):
    random_models.whisper_toy(tmp_path, vocab=51_864)
    rewrite(
        tmp_path / "generation_config.json",
        lambda config: (
            {k: v for k, v in config.items() if "_to_id" not in k} | {"is_multilingual": False}
        ),
    )
    rig = Rig(tmp_path)
    oracle, media = Oracle(rig.checkpoint), random_models.random_media(rig.spec, seed=0)
    # Whisper's generate would start a new segment at any timestamp that random weights make up.
    words = tuple(range(rig.spec.eos_token_id))
    others = list(range(rig.spec.eos_token_id, rig.spec.vocab_size))
    expected = oracle.model.generate(oracle.features([media]), suppress_tokens=others, **OPTIONS)
    rig.encode(media, 0)
    prompt = random_models.start_prompt(rig.spec)
    job = rig.job(rig.lease(0, [0]), prompt, allowed_tokens=words, **OPTIONS)
    assert (len(prompt), rig.spec.languages) == (2, {})
    assert rig.run(job) == expected.tolist()


def test_a_whisper_with_a_shorter_window_is_refused_at_start(tmp_path):
    random_models.whisper_toy(tmp_path)
    rewrite(tmp_path / "config.json", lambda config: config | {"max_source_positions": 750})
    with pytest.raises(StartupError, match="max_source_positions"):
        open_checkpoint(str(tmp_path))
