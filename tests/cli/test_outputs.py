"""What `transcribe` and `caption` write, and what `--skip-existing` makes of it."""

import json
import os

import numpy as np
import pytest

from tests.support.media import PHOTO, SPEECH, audio_bytes, clip_a, clip_b, silence
from tests.support.subtitles import broken_limits, read_back

FORMATS = "--format", "srt", "--format=vtt", "--format", "text"


def texts(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_each_format_is_written_and_the_json_converts_to_the_others(transcribe, run, tmp_path):
    direct, converted = tmp_path / "direct", tmp_path / "converted"
    assert transcribe(SPEECH, *FORMATS, "--format", "json", "--output-dir", direct)[0] == 0
    assert run("convert", direct, *FORMATS, "--output-dir", converted) == (0, "", "")
    written = texts(direct)
    assert json.loads(written.pop("speech.flac.json"))["segments"][0]["words"]
    assert sorted(written) == ["speech.flac.srt", "speech.flac.txt", "speech.flac.vtt"]
    assert texts(converted) == written
    assert not broken_limits(read_back(written["speech.flac.srt"]))


def test_json_has_the_confidences_that_python_has(transcribe, speech_client):
    saved = json.loads(transcribe(SPEECH, "--format", "json")[1])
    expected = speech_client.transcribe(SPEECH)
    assert saved["language_probability"] == pytest.approx(expected.language_probability, abs=0.01)
    for name in ("avg_logprob", "no_speech_prob", "compression_ratio", "temperature", "language"):
        value = getattr(expected.segments[0], name)
        assert saved["segments"][0][name] == pytest.approx(value, abs=0.01)


def test_alt_text_and_its_confidence_are_saved(run, server):
    arguments = "--alt-text", "--format", "json", "--server", server.address
    saved = json.loads(run("caption", PHOTO, *arguments)[1])
    assert saved["text"].startswith("A cup") and saved["text"].endswith(".")
    assert -3 < saved["avg_logprobs"][0] < 0


def test_start_and_end_choose_a_part_and_keep_the_files_times(transcribe, tmp_path):
    (path := tmp_path / "talk.wav").write_bytes(
        audio_bytes(np.concatenate([silence(61), clip_a(), silence(3), clip_b()]))
    )
    [cue] = read_back(transcribe(path, "--start", "1:00.5", "--end", "66", "--format", "srt")[1])
    assert "morning train" in cue.text and 60.5 <= cue.start < 62


def test_split_channels_say_who_speaks(transcribe, tmp_path):
    left = np.concatenate([clip_a(), np.zeros_like(clip_b())])
    right = np.concatenate([np.zeros_like(clip_a()), clip_b()])
    (path := tmp_path / "call.wav").write_bytes(audio_bytes(np.stack([left, right])))
    named = "--split-channels", "--channel-name", "Ann"
    assert transcribe(path, *named, *FORMATS, "--output-dir", tmp_path / "out")[0] == 0
    written = texts(tmp_path / "out")
    first, second = written.pop("call.wav.txt").splitlines()
    assert first.startswith("Ann: The morning") and second.startswith("Channel 1: Nobody")
    for cues in map(read_back, written.values()):
        assert cues[0].text.startswith("[Ann] The") and cues[1].text.startswith("[Channel 1] No")


@pytest.fixture
def months(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for month, clip in ("jan", clip_a()), ("feb", clip_b()):
        (tmp_path / month).mkdir()
        (tmp_path / month / "1.wav").write_bytes(audio_bytes(clip))
    return tmp_path


SKIPPING = "--skip-existing", "--output-dir", "out"
SKIPPED = "0 done, 1 skipped, 0 failed\n"


@pytest.mark.skipif(not hasattr(os, "setxattr"), reason="needs extended attributes")
def test_a_skip_for_another_inputs_output_is_told_and_a_moved_input_is_not(transcribe, months):
    assert transcribe("jan", *SKIPPING)[0] == 0
    status, _, said = transcribe("feb", *SKIPPING)
    assert status == 0 and said.endswith(SKIPPED)
    assert said.startswith("warning: feb/1.wav: skipped, but out/1.wav.txt was made from jan/1.wav")
    (months / "jan").rename("january")
    assert transcribe("january", *SKIPPING) == (0, "", SKIPPED)


def test_no_format_is_added_to_the_outputs_of_another_input(transcribe, months):
    assert transcribe("jan", *SKIPPING)[0] == 0
    _, _, said = transcribe("feb", *SKIPPING, *FORMATS)
    assert "was made from jan/1.wav" in said and said.endswith(SKIPPED)
    assert list(texts(months / "out")) == ["1.wav.txt"]


def test_an_output_of_unknown_origin_is_kept_and_only_missing_formats_are_made(transcribe, months):
    (out := months / "out").mkdir()
    (out / "1.wav.txt").write_text("corrected")
    _, _, said = transcribe("feb", *SKIPPING)
    assert "by name alone" in said and "feb/1.wav, for out/1.wav.txt" in said
    assert said.endswith(SKIPPED)
    assert transcribe("feb", *SKIPPING, *FORMATS)[2].endswith("1 done, 0 skipped, 0 failed\n")
    assert len(texts(out)) == 3 and texts(out)["1.wav.txt"] == "corrected"
