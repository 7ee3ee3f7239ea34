import json

import pytest

from tests.support import command
from tests.support.media import PHOTO, SPEECH, speech


@pytest.fixture
def run(speech_server, monkeypatch, capfd):
    monkeypatch.setenv("SLOTSTREAM_SERVER", speech_server.address)
    return command.in_process(monkeypatch, capfd)


def test_bench_reports_the_load_and_warns_that_repeats_were_cached(run):
    flags = "--repeat", "2", "--concurrency", "1", "--format", "json"
    status, printed, said = run("bench", str(SPEECH), *flags)
    summary = json.loads(printed)
    assert (status, summary["requests"], summary["concurrency"]) == (0, 2, 1)
    audio_seconds = summary["audio_seconds_per_second"] * summary["seconds"]
    assert audio_seconds == pytest.approx(2 * len(speech()) / 16000, abs=0.01)
    assert 0 < summary["first_token_p95"] < summary["latency_p95"] <= summary["seconds"]
    assert summary["reused_windows"] >= 1
    assert "cached" in said


def test_a_failed_request_names_its_file_and_gives_no_figures(run, tmp_path):
    (tmp_path / "notes.wav").write_text("This is not audio.")
    status, printed, said = run("bench", str(tmp_path))
    assert (status, printed) == (3, "")
    assert "notes.wav" in said


def test_recordings_and_images_are_not_measured_together(run):
    status, _, said = run("bench", str(SPEECH), str(PHOTO))
    assert status == 2
    assert "not both" in said
