import os
import pickle

import pytest

from model_runtime.config import StartupError
from slotstream.settings import Settings
from slotstream.settings_loader import load_settings

CLEAN = """\
port: 6000
http_port: 6001
reuse: false
models:
  - source: openai/whisper-base
    slots: 16
  - name: blip
    source: Salesforce/blip-image-captioning-large
"""


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith("SLOTSTREAM_"):
            monkeypatch.delenv(name)


@pytest.fixture
def load(tmp_path):
    def load(content, **overrides):
        path = tmp_path / "slotstream.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_settings(path, **overrides)

    return load


def test_flags_beat_variables_which_beat_the_file(load, monkeypatch):
    monkeypatch.setenv("SLOTSTREAM_PORT", "7000")
    monkeypatch.setenv("SLOTSTREAM_HTTP_PORT", "7001")
    settings = load(CLEAN, port=8000, http_port=None)
    assert (settings.port, settings.http_port, settings.reuse) == (8000, 7001, False)


@pytest.mark.parametrize("variable", ["SLOTSTREAM_MODEL", "SLOTSTREAM_MODELS"])
def test_models_come_from_one_place_only(load, monkeypatch, variable):
    monkeypatch.setenv(variable, "a=org/one, org/two")
    assert [(m.name, m.source) for m in load(CLEAN).models] == [
        ("a", "org/one"),
        ("two", "org/two"),
    ]
    assert [m.name for m in load(CLEAN, model=["org/three"]).models] == ["three"]


def test_variables_that_are_not_settings_are_left_alone(monkeypatch):
    for name in "SLOTSTREAM_EVAL_DATA", "SLOTSTREAM_API_KEY", "MODEL", "MODELS", "PORT":
        monkeypatch.setenv(name, "x")
    monkeypatch.setenv("SLOTSTREAM_SLOTS", "")
    settings = load_settings()
    assert (settings.models, settings.api_keys, settings.port) == ((), (), 50051)


def test_a_model_entry_overrides_the_general_setting(load):
    settings = load(CLEAN, slots=4, precision="float32")
    whisper, blip = map(settings.replica_config, settings.models)
    assert (whisper.name, whisper.slots, whisper.precision) == ("whisper-base", 16, "float32")
    assert (blip.name, blip.slots) == ("blip", 4)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "  \r\n"),
        CLEAN.replace(" ", "\N{NO-BREAK SPACE}"),
        "# Our server\n---\n" + CLEAN + "\n\n",
        CLEAN.replace("http_port", "http-port").replace("models", "model"),
        CLEAN.replace("port: 6000", 'Port: "6000"').replace("false", "No"),
        CLEAN + "slots: auto\nself_slots:\nadmin_key: null\ndevice: AUTO\n",
        CLEAN + "max_upload_bytes: 4 GiB\nmax_image_pixels: 250_000_000\n",
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(load, saved):
    assert load(saved) == load(CLEAN)


def test_entries_may_share_values_through_an_anchor(load):
    settings = load("models:\n- &a {source: org/one, slots: 3}\n- {<<: *a, source: org/two}")
    assert [(model.name, model.slots) for model in settings.models] == [("one", 3), ("two", 3)]


def test_keys_that_look_like_numbers_stay_as_typed(load):
    settings = load("admin_key: 0123\napi_keys: [1e3, no]")
    assert (settings.admin_key, settings.api_keys) == ("0123", ("1e3", "no"))


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        ("prot: 1", "unknown setting 'prot'; did you mean port?"),
        ("models: [{source: a, slot: 1}]", "did you mean slots?"),
        ("models: [{sorce: a}]", "did you mean source?"),
        ("models: [{name: a}]", "models entry 1 source"),
        ("models: [a/m, b/m]", "two are named m"),
        ("port: 70000", "bad setting port ('70000')"),
        ("slots: 0", "greater than 0"),
        ("upload_timeout: nan", "upload_timeout"),
        ("precision: fp16", "'float16'"),
        ("port: 1\nreuse: no\nport: 2", "line 3: port is set twice"),
        ("models:\n\t- a", "line 2"),
        ("port=1", "one setting a line"),
        ("# caf\xe9".encode("latin-1"), "UTF-8"),
        ("host: 0.0.0.0", "--insecure"),
        ("host: 0.0.0.0\nadmin_key: a", "--insecure"),
        ("api_keys: a\nadmin_key: a", "must differ"),
        ("tls_cert: missing.pem", "there is no file missing.pem"),
        (f"tls_cert: {__file__}", "both tls_cert and tls_key"),
        ("gateways: 2\ndetach: true", "redis_url"),
        ("executor: thread\ndetach: true", "need ray"),
        ("executor: process\nray_address: auto", "need ray"),
        ("executor: threads", "'ray', 'process' or 'thread'"),
    ],
)
def test_a_bad_file_gives_one_line_that_names_the_cause(load, saved, words):
    with pytest.raises(StartupError) as caught:
        load(saved)
    assert words in str(caught.value)
    assert "\n" not in str(caught.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(StartupError, match=r"absent\.yaml: No such file"):
        load_settings(tmp_path / "absent.yaml")


@pytest.mark.parametrize(
    "given",
    [{"host": "localhost"}, {"host": "::1"}]
    + [{"host": "0.0.0.0", **way} for way in ({"insecure": True}, {"api_keys": "k"})],
)
def test_loopback_a_key_or_insecure_allows_listening(given):
    assert load_settings(**given).host == given["host"]


@pytest.mark.parametrize(
    "saved", ["admin_key: s3cret key", "api_keys: [s3cret", "redis_url: :s3cret@host"]
)
def test_errors_do_not_show_secrets(load, saved):
    with pytest.raises(StartupError) as caught:
        load(saved)
    assert "s3cret" not in str(caught.value)
    assert caught.value.__suppress_context__


def test_settings_travel_by_pickle_and_print_no_secret():
    settings = Settings(api_keys="s3cret-1", admin_key="s3cret-2", redis_url="redis://:s3cret@h")
    assert pickle.loads(pickle.dumps(settings)) == settings
    assert "s3cret" not in f"{settings} {settings!r}"


def test_a_revision_is_no_part_of_a_models_name():
    models = Settings(models=["lab/swedish@refs/pr/1", "./runs/swedish@2"]).models
    assert [model.name for model in models] == ["swedish", "swedish@2"]
