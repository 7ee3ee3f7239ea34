import pytest

from tests.support import command


@pytest.fixture
def run(monkeypatch, capfd):
    return command.in_process(monkeypatch, capfd)


@pytest.fixture
def transcribe(run, speech_server):
    return lambda *arguments: run("transcribe", *arguments, "--server", speech_server.address)
