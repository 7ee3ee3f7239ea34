"""Loading and unloading on a running `slotstream serve`."""

import contextlib
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest

from benchmarks.usage import memory_bytes
from slotstream import Client, SlotstreamError
from tests.support.processes import (
    SPEECH,
    Server,
    eventually,
    long_recording,
    slotstream,
    transcribe,
)
from tests.support.speech import tiny

BASE = "base=openai/whisper-base"


@contextlib.contextmanager
def serving(folder, *options):
    server = Server(folder / "log", *options)
    try:
        yield server
    finally:
        server.process.terminate()
        server.process.wait()
    assert "Traceback" not in server.log(), server.log()


@contextlib.contextmanager
def steady_load(server):
    """Fails if a request is lost, or if the server is ever unready."""
    expected, ended = transcribe(server.client), threading.Event()

    def load():
        with Client(server.address, api_key="user-key") as client:
            while not ended.wait(1):
                assert transcribe(client) == expected
                assert httpx.get(f"http://{server.http}/readyz").status_code == 200

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(load)
        try:
            yield
        finally:
            ended.set()
        running.result()


def refusal(call, *arguments, **options):
    with pytest.raises(SlotstreamError) as raised:
        call(*arguments, **options)
    return raised.value.code, raised.value.message


def states(server):
    return {model.name: model.state for model in server.client.list_models(include_unloaded=True)}


@pytest.mark.parametrize(
    "layout",
    [
        ["--executor", "thread"],
        pytest.param(["--executor", "process", "--gateways", "2"], marks=pytest.mark.slow),
        pytest.param(["--executor", "ray"], marks=pytest.mark.slow),
    ],
    ids=lambda layout: layout[1],
)
def test_a_model_is_loaded_drained_and_loaded_again_under_load(tmp_path, layout):
    broken = shutil.copytree(tiny().folder.path, tmp_path / "broken", symlinks=False)
    (broken / "model.safetensors").write_text("not weights")
    with serving(tmp_path, *layout, "--loadable", BASE, "--loadable", broken) as server:
        client, admin, pid = server.client, server.admin, server.process.pid
        at = ["--server", server.address, "--api-key", "admin-key"]
        assert [model.name for model in client.list_models()] == ["tiny"]
        assert "unloaded" in slotstream("models", *at).stdout
        code, message = refusal(client.transcribe, SPEECH, model="base")
        assert code == grpc.StatusCode.NOT_FOUND and "slotstream models load base" in message
        assert refusal(client.load_model, "base")[0] == grpc.StatusCode.PERMISSION_DENIED
        assert refusal(admin.load_model, "openai/whisper-small")[0] == grpc.StatusCode.NOT_FOUND

        with steady_load(server):
            before = memory_bytes(pid)
            assert slotstream("models", "load", "base", *at).stdout == "base is loaded.\n"
            events = client.transcribe_stream(long_recording(2), model="base")
            next(events)
            loaded = memory_bytes(pid)
            assert admin.unload_model("base").state == "unloaded"
            assert "".join(getattr(e, "text", "") for e in events).count("morning train") >= 2
        returned = (loaded - memory_bytes(pid)) / (loaded - before)
        print(f"{returned:.1%} of {(loaded - before) / 1e6:.0f} MB was returned")
        assert returned >= 0.9
        assert [replica.model for replica in admin.stats().replicas] == ["tiny"]

        with steady_load(server):
            code, message = refusal(admin.load_model, "broken")
            assert code == grpc.StatusCode.UNAVAILABLE and "model.safetensors" in message
            assert admin.load_model("base").ready_replicas == 1
            assert "morning train" in client.transcribe(SPEECH, model="base").text
        assert states(server) == {"tiny": "loaded", "base": "loaded", "broken": "unloaded"}
        assert [replica.restarts for replica in admin.stats().replicas] == [0, 0]
        assert admin.unload_model("tiny").state == "unloaded"
        assert client.transcribe(SPEECH, model="whisper-1").model == "base"


def test_an_unused_model_is_unloaded_and_the_next_request_waits_for_it(tmp_path):
    with serving(tmp_path, "--executor", "thread", "--idle-unload", "2") as server:
        expected = transcribe(server.client)
        eventually(lambda: "tiny is unloaded" in server.log())
        assert states(server) == {"tiny": "idle"}
        assert httpx.get(f"http://{server.http}/readyz").status_code == 200
        assert transcribe(server.client) == expected
