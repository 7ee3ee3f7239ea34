"""What `serve` refuses before it starts Ray."""

import socket

import pytest
import typer

from slotstream.cli import app
from slotstream.launcher import preflight
from slotstream.settings import Settings
from slotstream.settings_loader import load_settings
from tests.support.processes import TINY, free_port, slotstream, the_error

NO_SUCH_MODEL = ("--model", "nobody/no-such-model")


def refusal(*arguments):
    run = slotstream("serve", *arguments, HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="")
    assert len(run.stderr.splitlines()) == 1, run.stderr
    return the_error(run)


@pytest.mark.parametrize("flag", ["--port", "--http-port"])
def test_a_port_in_use_is_refused_before_any_model_is_looked_for(flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        error = refusal(*TINY, *NO_SUCH_MODEL, flag, port)
    assert port in error
    assert "in use" in error
    assert flag in error


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (NO_SUCH_MODEL, "cannot serve nobody/no-such-model"),
        (("--model", "base"), "a hub name has its owner"),
        (("--model", "./nowhere"), "cannot serve ./nowhere: there is no such folder"),
        (("--device", "cuda"), "CUDA is not available"),
        (("--slots", "many"), "slots ('many')"),
        (("--detach",), "--ray-address"),
    ],
)
def test_a_start_that_cannot_work_ends_in_one_line(arguments, cause):
    assert cause in refusal(*TINY, *arguments)


@pytest.mark.parametrize(
    ("flag", "address", "cause"),
    [("--redis-url", "redis://:hunter2@127.0.0.1", "Redis"), ("--ray-address", "127.0.0.1", "Ray")],
)
def test_an_absent_redis_or_cluster_is_named(flag, address, cause):
    error = refusal(*TINY, flag, f"{address}:{free_port()}")
    assert cause in error
    assert "hunter2" not in error


def test_every_setting_is_a_flag():
    options = typer.main.get_command(app).commands["serve"].params
    assert {option.name for option in options} == {*Settings.model_fields, "config"}
    assert {"--model", "--http-port", "--self-slots"} <= {option.opts[0] for option in options}


@pytest.mark.parametrize(
    ("gpus", "device", "whisper"),
    [(0, "cpu", "whisper-base"), (1, "cuda", "whisper-large-v3-turbo")],
)
def test_default_models_suit_the_device(gpus, device, whisper):
    settings = preflight.settle(load_settings(), gpus)
    assert settings.device == device
    assert [model.name for model in settings.models] == [whisper, "blip-image-captioning-large"]


def test_one_machine_refuses_more_replicas_than_it_has_gpus():
    settings = preflight.settle(load_settings(replicas=3), 2)
    with pytest.raises(preflight.StartupError, match="need 3 GPUs, and this machine has 2"):
        preflight.make_plan(settings, 2)


@pytest.mark.parametrize(("keys", "warned"), [({}, True), ({"SLOTSTREAM_API_KEYS": "abc"}, False)])
def test_the_clients_key_variable_is_not_silently_taken_for_the_servers(keys, warned):
    run = slotstream("serve", "--detach", SLOTSTREAM_API_KEY="abc", **keys)
    assert ("set SLOTSTREAM_API_KEYS" in run.stderr) == warned
    assert "abc" not in run.stderr
