"""Fine-tuned folders, as people really save them, are served or refused with the cause."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.rig import Rig
from model_runtime.checkpoint import open_checkpoint
from model_runtime.config import StartupError
from slotstream.gateway.models import ServedModel
from slotstream.gateway.speech.options import SpeechOptions
from slotstream.launcher.preflight import fetch_models
from slotstream.settings_loader import load_settings
from slotstream_protos.v1.speech_pb2 import TranscribeOptions
from tests.support.media import RATE, TEXT_A, clip_a

TOKENIZER_FILES = ["tokenizer.json", "vocab.json", "merges.txt", "added_tokens.json"]


@pytest.fixture(scope="module")
def tiny():
    return open_checkpoint("openai/whisper-tiny")


@pytest.fixture
def folder(tiny, tmp_path):
    """A copy of whisper-tiny that a test may change."""
    for file in tiny.folder.path.iterdir():
        if file.suffix == ".safetensors":
            (tmp_path / file.name).symlink_to(file)
        else:
            shutil.copyfile(file, tmp_path / file.name)
    return tmp_path


def remove(folder, *names):
    for name in names:
        (folder / name).unlink()


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def shard(folder):
    tensors = load_file(folder / "model.safetensors")
    remove(folder, "model.safetensors")
    files = {name: f"model-0000{1 + ('decoder' in name)}-of-00002.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file(
            {name: t.half() for name, t in tensors.items() if files[name] == file}, folder / file
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def refusal(folder):
    with pytest.raises(StartupError) as raised:
        open_checkpoint(str(folder))
    assert str(folder) in str(raised.value)
    assert "\n" not in str(raised.value)
    return str(raised.value)


def transcribe(folder, **options):
    """The rig, the prompt, and the tokens for clip A."""
    rig = Rig(folder, slots=1, self_slots=1)
    spec = rig.spec
    prompt = [
        spec.decoder_start_token_id,
        spec.languages["en"],
        spec.transcribe_token,
        spec.timestamps.off,
    ]
    rig.encode(clip_a().tobytes(), 0)
    return rig, prompt, rig.run(rig.job(rig.lease(0, [0]), prompt, **options))[0]


def test_without_tokenizer_files_it_is_refused(folder):
    remove(folder, *TOKENIZER_FILES)
    assert "lacks tokenizer.json" in refusal(folder)


def test_the_older_tokenizer_files_are_enough(folder, tiny):
    remove(folder, "tokenizer.json")
    checkpoint = open_checkpoint(str(folder))
    assert checkpoint.spec == tiny.spec
    assert checkpoint.tokenizer.encode(TEXT_A, add_special_tokens=False).ids == (
        tiny.tokenizer.encode(TEXT_A, add_special_tokens=False).ids
    )


def test_sharded_half_precision_weights_without_a_generation_config_are_served(folder, tiny):
    remove(folder, "generation_config.json", "preprocessor_config.json")
    shard(folder)
    rig, _, tokens = transcribe(folder)
    assert tiny.tokenizer.decode(tokens).strip() == TEXT_A
    assert rig.spec.languages == tiny.spec.languages
    assert rig.spec.alignment_heads


def test_turbo_translates_only_if_it_was_tuned_to(folder, tiny):
    assert tiny.spec.translates
    edit(folder / "config.json", encoder_layers=32, decoder_layers=4)
    assert not open_checkpoint(str(folder)).spec.translates
    edit(folder / "generation_config.json", task="translate")
    assert open_checkpoint(str(folder)).spec.translates


def test_a_missing_shard_is_named(folder):
    shard(folder)
    remove(folder, "model-00002-of-00002.safetensors")
    assert refusal(folder).endswith("it lacks model-00002-of-00002.safetensors")


def test_128_mel_bins_give_the_tokens_that_transformers_gives(folder):
    from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration

    remove(folder, "model.safetensors")
    shape = {"d_model": 96, "encoder_layers": 1, "decoder_layers": 1, "num_mel_bins": 128}
    torch.manual_seed(0)
    config = WhisperConfig.from_pretrained(folder, init_std=0.2, **shape)
    model = WhisperForConditionalGeneration(config).eval()
    model.save_pretrained(folder)
    rig, prompt, tokens = transcribe(folder, max_new_tokens=6)

    features = WhisperFeatureExtractor(128)(np.array(clip_a()), sampling_rate=RATE).input_features
    with torch.no_grad():
        logits = model(torch.tensor(features), decoder_input_ids=torch.tensor([prompt + tokens]))[0]
    logits[..., list(rig.spec.suppress_tokens)] = -torch.inf
    assert len(set(tokens)) > 1
    assert tokens == logits[0, len(prompt) - 1 : -1].argmax(dim=-1).tolist()


def test_alignment_heads_in_layers_that_were_distilled_away_are_not_used(folder, tiny):
    assert max(layer for layer, _ in tiny.spec.alignment_heads) >= 2
    edit(folder / "config.json", decoder_layers=2)
    assert open_checkpoint(str(folder)).spec.alignment_heads == tuple((1, h) for h in range(6))


def test_a_ctranslate2_folder_is_refused(folder):
    remove(folder, "model.safetensors")
    (folder / "config.json").write_text('{"alignment_heads": [[2, 2]], "lang_ids": [50259]}')
    for name in "model.bin", "vocabulary.txt":
        (folder / name).touch()
    assert "CTranslate2" in refusal(folder)


@pytest.mark.parametrize("has_config", [False, True])
def test_a_lora_adapter_is_refused(folder, has_config):
    remove(folder, "model.safetensors", *["config.json"] * (not has_config))
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    (folder / "adapter_model.safetensors").touch()
    assert "LoRA adapter; merge it" in refusal(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_missing_file_is_named(folder, name):
    remove(folder, name)
    assert f"it lacks {name}" in refusal(folder)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", "{", "config.json is not a JSON object"),
        ("config.json", '{"model_type": "wav2vec2"}', "'wav2vec2', not whisper or "),
        ("config.json", '{"model_type": "whisper"}', "config.json lacks 'decoder_layers'"),
        ("tokenizer.json", "version https://git-lfs", "its tokenizer cannot be read"),
        ("model.safetensors.index.json", '{"metadata": {}}', "lacks weight_map"),
    ],
)
def test_a_broken_file_is_named(folder, name, content, cause):
    remove(folder, "model.safetensors")
    (folder / name).write_text(content)
    assert cause in refusal(folder)


def test_weights_that_git_lfs_never_fetched_are_named(folder):
    remove(folder, "model.safetensors")
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(StartupError, match=r"model\.safetensors cannot be read"):
        Rig(folder, slots=1, self_slots=1)


def test_a_special_token_in_a_prompt_stays_text(tiny):
    tokens = tiny.tokenizer.encode("<|endoftext|>", add_special_tokens=False).ids
    assert tiny.spec.eos_token_id not in tokens


def test_the_tokenizer_of_another_whisper_generation_is_refused(folder):
    edit(folder / "generation_config.json", no_timestamps_token_id=50364)  # as in large-v3
    assert "tokenizer is another Whisper's" in refusal(folder)


def language_of(folder, **asked):
    checkpoint = open_checkpoint(str(folder))
    model = ServedModel("tuned", checkpoint.spec, checkpoint.tokenizer)
    return SpeechOptions(model, TranscribeOptions(**asked)).language


@pytest.mark.parametrize(
    "fixed",
    [
        *({"language": written} for written in ("sv", "swedish", "<|sv|>")),
        {"forced_decoder_ids": [[1, 50273], [2, 50359]]},
    ],
)
def test_a_fine_tunes_language_is_its_default(folder, fixed):
    edit(folder / "generation_config.json", **fixed)
    assert language_of(folder) == "sv"
    assert language_of(folder, language="de") == "de"
    assert language_of(folder, language="auto") is None
    assert language_of(folder, language_candidates=["da", "no"]) is None


def test_the_english_that_openais_config_forces_is_no_fine_tunes_language(folder):
    assert language_of(folder) is None
    remove(folder, "generation_config.json")
    assert language_of(folder) is None


def test_alignment_heads_that_do_not_exist_get_a_warning_at_load(folder, caplog):
    fetch_models(load_settings(models=[str(folder)]), weights=False)
    assert not caplog.text
    edit(folder / "config.json", decoder_layers=2)
    fetch_models(load_settings(models=[str(folder)]), weights=False)
    assert "alignment_heads name layers or heads that it lacks" in caplog.text
