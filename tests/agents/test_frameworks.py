"""LiveKit's and Pipecat's own OpenAI clients hear two turns, with only the base URL changed."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.support.command import program
from tests.support.media import clip_a, clip_b, raw, silence
from tests.support.speech import A, B, plain

HERE = Path(__file__).parent
CLIENTS = [
    *("livekit-http", "livekit-socket", "livekit-socket-own-vad"),
    *("pipecat-http", "pipecat-socket", "pipecat-socket-server-vad"),
]


@pytest.fixture(scope="module")
def keyed_server(stack):
    with stack.gateway(stack.models[:1], api_keys=["sesame"]) as server:
        yield server


@pytest.mark.parametrize("client", CLIENTS)
def test_a_framework_hears_each_turn(keyed_server, client, tmp_path):
    python = program(str(HERE.parents[1] / ".venv-agents/bin/python"))
    turns = [tmp_path / "a.pcm", tmp_path / "b.pcm"]
    for path, clip in zip(turns, (clip_a(), clip_b()), strict=True):
        path.write_bytes(raw(np.concatenate([silence(0.5), clip, silence(1.5)])))
    command = [python, "-I", HERE / "drive.py", client, keyed_server.http_address, *turns]
    done = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "ERROR" not in done.stderr
    assert [plain(text) for text in json.loads(done.stdout)] == [A, B]
    keyed_server.wait_idle()
