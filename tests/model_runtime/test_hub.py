"""Repositories as people publish them, and networks as people have them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.hub import Hub
from tests.support.speech import tiny


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path) as hub:
        yield hub
        hub.shutdown()


@pytest.fixture
def files():
    names = "config.json", "generation_config.json", "tokenizer.json", "vocab.json"
    return {name: (tiny().folder.path / name).read_bytes() for name in names} | {
        "model.safetensors": b"weights"
    }


@pytest.mark.parametrize("other", ["vocabulary.json", "adapter_config.json"])
def test_a_repository_that_also_holds_another_format_is_served(hub, files, other):
    hub.add("lab/swedish", files | {other: b"{}", "model.bin": b"converted"})
    assert Path(hub.open("lab/swedish")).is_dir()
    assert Path(hub.open("lab/swedish", weights=True), "model.safetensors").is_file()


def test_a_repository_with_only_ctranslate2s_format_is_refused(hub):
    hub.add("lab/converted", {"config.json": b'{"lang_ids": [1]}', "vocabulary.json": b"[]"})
    assert "CTranslate2" in hub.open("lab/converted")


def test_a_quantised_model_is_refused_before_its_weights_are_fetched(hub, files):
    config = json.loads(files["config.json"]) | {"quantization_config": {"load_in_8bit": True}}
    hub.add("lab/8bit", files | {"config.json": json.dumps(config).encode()})
    assert "use the unquantised model" in hub.open("lab/8bit", weights=True)
    assert "model.safetensors" not in hub.fetched


def test_only_the_files_that_are_read_are_fetched(hub, files):
    hub.add("lab/tuned", files | {"checkpoint-500/config.json": b"{}", "eval.txt": b"scores"})
    hub.open("lab/tuned", weights=True)
    assert set(hub.fetched) == set(files)


def test_a_model_that_another_program_cached_in_part_opens_offline(hub, files):
    hub.add("lab/tuned", files | {"eval.txt": b"scores"})
    fetch = "import huggingface_hub as h; h.snapshot_download('lab/tuned', ignore_patterns=['*al*'"
    subprocess.run([sys.executable, "-c", f"{fetch}, 'vocab*'])"], env=hub.environment, check=True)
    assert Path(hub.open("lab/tuned", weights=True, HF_HUB_OFFLINE="1")).is_dir()


def test_a_revision_can_be_named(hub, files):
    hub.add("lab/swedish", files)
    commit = hub.add("lab/swedish", files, "strict")
    assert Path(hub.open("lab/swedish@strict")).name == commit
    assert "no such revision" in hub.open("lab/swedish@loose")


def test_every_node_of_a_cluster_is_given_the_commit_that_the_launcher_found(hub, files):
    commit = hub.add("lab/swedish", files)
    plan = (
        "from slotstream.launcher import preflight as p; from slotstream.settings_loader import *;"
        "s = load_settings(models='lab/swedish', ray_address='auto');"
        "print(p.plan_for_cluster(s, p.ClusterSize(1, 0, 0))[1].replicas[0].config.source)"
    )
    source = subprocess.check_output([sys.executable, "-c", plan], env=hub.environment, text=True)
    hub.add("lab/swedish", files)
    other_node = {"HF_HOME": hub.environment["HF_HOME"] + "/other"}
    assert Path(hub.open(source.strip(), **other_node)).name == commit


def test_a_typo_and_a_gated_model_are_told_apart(hub, files):
    hub.add("gated/model", files)
    missing, gated = hub.open("lab/typo"), hub.open("gated/model")
    assert "not on the model hub" in missing
    assert "gated; accept its terms" in gated
    assert "HF_TOKEN" in missing and "HF_TOKEN" in gated


@pytest.mark.parametrize("scheme", ["http", "socks5"])
def test_a_proxy_that_refuses_is_one_line_that_names_its_variable(hub, scheme):
    proxy = hub.url.replace("http://", f"{scheme}://user:hunter2@")
    refusal = hub.open("lab/any", HTTPS_PROXY=proxy, HF_ENDPOINT=hub.url.replace("http", "https"))
    assert refusal.startswith("cannot serve lab/any") and "HTTPS_PROXY" in refusal
    assert "hunter2" not in refusal


def test_a_broken_download_is_one_line(hub, files):
    hub.add("lab/tuned", files)
    hub.broken = "model.safetensors"
    assert "the model hub did not give it" in hub.open("lab/tuned", weights=True)
