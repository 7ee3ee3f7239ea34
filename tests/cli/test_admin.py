import json
import re

import numpy as np
import pytest
from grpc import StatusCode

from slotstream import Client, SlotstreamError, TextDelta
from tests.support import command
from tests.support.media import SPEECH, audio_bytes, speech
from tests.support.stack import eventually


@pytest.fixture(scope="module")
def locked(stack):
    with stack.gateway(stack.models[:1], admin_key="root") as server:
        yield server


@pytest.fixture
def run(locked, monkeypatch, capfd):
    monkeypatch.setenv("SLOTSTREAM_SERVER", locked.address)
    monkeypatch.setenv("SLOTSTREAM_ADMIN_KEY", "root")
    return command.in_process(monkeypatch, capfd)


def selves(table):
    """The tokens of each self slot."""
    return map(int, re.findall(r"self \d+ +\w+ +[\d.]+ s +(\d+)", table))


def test_a_running_request_is_listed_and_evicted(run, locked):
    assert run("slots", "list") == (0, "No slots are leased.\n", "")
    with Client(locked.address) as client:
        events = client.transcribe_stream(audio_bytes(np.tile(speech(), 60)), request_id="lecture")
        next(event for event in events if isinstance(event, TextDelta))
        row = r"^lecture +tiny +\S+ +cross \d+ +\w+ +[\d.]+ s +\d+ +[\d.]+ MB"
        eventually(lambda: re.search(row, run("slots", "list")[1], re.MULTILINE))
        assert re.search(r"lecture +tiny +transcribe", run("requests")[1])
        eventually(lambda: any(selves(run("slots", "evict", "--all", "--dry-run")[1])))
        assert "Would end 1 request (lecture)" in run("slots", "evict", "--all", "--dry-run")[1]
        assert "Ended 1 request (lecture)" in run("slots", "evict", "--request-id", "lecture")[1]
        with pytest.raises(SlotstreamError) as evicted:
            list(events)
    assert evicted.value.code is StatusCode.ABORTED
    locked.wait_idle()
    assert "1 ABORTED" in run("stats")[1]


def test_cached_slots_are_listed_on_request_and_can_be_cleared(run, locked):
    with Client(locked.address) as client:
        client.transcribe(SPEECH)
    locked.wait_idle()
    listing = "slots", "list", "--cached", "--format", "json"
    assert {json.loads(line)["state"] for line in run(*listing)[1].splitlines()} == {"cached"}
    assert "Ended 0 requests and freed" in run("slots", "evict", "--idle")[1]
    assert run(*listing) == (0, "", "")


def test_models_are_listed_with_their_other_names(run):
    assert re.search(r"tiny +speech \(default\) .*whisper-1", run("models")[1])


def test_eviction_needs_a_selector_and_the_key(run):
    assert run("slots", "evict")[0] == 2
    status, _, said = run("slots", "evict", "--all", "--api-key", "wrong")
    assert (status, said.count("\n")) == (3, 1)
    assert "key is not valid" in said
    assert "--api-key" in said
