import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.random_models import start_prompt
from benchmarks.rig import Rig
from encoder_svc.layers import EncoderInput, WindowShape
from encoder_svc.models import whisper
from model_runtime.checkpoint import open_checkpoint
from model_runtime.devices import cpu_backends
from model_runtime.families.whisper import SAMPLES_PER_POSITION
from model_runtime.kernels import native
from model_runtime.weights import Weights
from tests.support import media

pytestmark = pytest.mark.skipif(not cpu_backends(), reason="the tuned path needs our kernels")

TINY = "openai/whisper-tiny"


@pytest.fixture(scope="module")
def tuned():
    return Rig(TINY, precision="auto", cached_tail=True)


def transcribe(rig, clip, full=False):
    rig.kv_cache.cross_kv[:, :, 0] = -1  # These bytes are a scale of NaN.
    rig.encode(clip.tobytes(), 0, full)
    (tokens,) = rig.run(rig.job(rig.lease(0, [0]), start_prompt(rig.spec)))
    return rig.checkpoint.tokenizer.decode(tokens).strip()


def test_the_tuned_path_hears_the_same_with_the_cached_tail_and_without(tuned):
    assert (tuned.runtime.precision, tuned.kv_cache.cross_kv.dtype) == ("int8", torch.int8)
    clip = media.clip_a()
    assert transcribe(tuned, clip) == transcribe(tuned, clip, full=True) == media.TEXT_A


def test_the_tail_spares_all_but_the_audio_and_a_margin(tuned):
    def positions(seconds, full=False):
        window = EncoderInput(media.silence(seconds).tobytes(), full)
        return tuned.encoder.measure(window).size / 4 / SAMPLES_PER_POSITION

    assert [positions(0), positions(2), positions(29), positions(2, True)] == [150, 250, 1500, 1500]


def test_a_clip_under_the_least_length_for_these_weights_is_encoded_in_full(monkeypatch):
    monkeypatch.setattr(Weights, "fingerprint", lambda _: "measured")
    monkeypatch.setattr(whisper, "_MEASURED_WITH_TAIL", {"measured": 2})
    encoder = Rig(TINY, slots=1, self_slots=1, precision="auto").encoder
    windows = [EncoderInput(media.silence(seconds).tobytes()) for seconds in (1.9, 2)]
    assert [encoder.measure(window).exact for window in windows] == [True, False]


@pytest.mark.parametrize(
    "config",
    [
        {"precision": "float32", "cached_tail": True},
        {"precision": "auto"},
    ],
)
def test_the_tail_is_not_used_where_it_was_not_asked_for_and_never_in_float32(config):
    encoder = Rig(TINY, slots=1, self_slots=1, **config).encoder
    assert encoder.measure(encoder.blank()) == WindowShape(4 * 30 * media.RATE, 1500, exact=True)


@pytest.mark.parametrize(
    ("config", "used"),
    [
        ({"precision": "auto"}, True),
        ({"precision": "int8"}, False),
        ({"precision": "auto", "cached_tail": False}, False),
    ],
)
def test_whisper_base_uses_the_tail_by_default(config, used):
    assert Rig("openai/whisper-base", slots=1, self_slots=1, **config).encoder.cached_tail is used


@pytest.mark.slow
@pytest.mark.parametrize(("size", "used"), [("small", False), ("large-v3-turbo", True)])
def test_of_the_larger_sizes_only_turbo_uses_it_by_default(size, used):
    rig = Rig(f"openai/whisper-{size}", slots=1, self_slots=1, precision="auto")
    assert rig.encoder.cached_tail is used


def test_a_fine_tune_of_whisper_base_does_not(tmp_path):
    folder = shutil.copytree(open_checkpoint("openai/whisper-base").folder.path, tmp_path / "tuned")
    weights = load_file(folder / "model.safetensors")
    weights["model.decoder.layers.5.encoder_attn.v_proj.weight"] *= 1.01
    save_file(weights, folder / "model.safetensors")
    assert not Rig(folder, slots=1, self_slots=1, precision="auto").encoder.cached_tail


def test_without_a_compiler_the_same_step_runs_uncompiled_and_the_log_says_so(
    monkeypatch, caplog, tmp_path
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(native, "load", native.load.__wrapped__)
    with caplog.at_level(logging.WARNING):
        rig = Rig(TINY, precision="auto", compile=True)
    assert (rig.runner.mode, rig.runner.state.backend.attention) == ("eager", "sdpa")
    assert "kernels are off" in caplog.text and "no C++ compiler" in caplog.text
    assert any("kernels are off" in warning for warning in rig.runner.warnings)
    assert transcribe(rig, media.clip_a()) == media.TEXT_A


def test_a_window_of_over_30_seconds_is_refused_not_cut(tuned):
    with pytest.raises(ValueError, match="30 s"):
        tuned.encoder.measure(EncoderInput(media.silence(30.1).tobytes()))
