"""`slotstream convert`. No server runs."""

import json

import pytest

# As the first release wrote them.
SEGMENT = {"start": 1.0, "end": 2.5, "text": " Good morning.", "channel": 0, "words": []}
ENDING = {"finish_reason": "stop", "warnings": []}
TRANSCRIPT = {
    "file": "talks/a.mp3",
    "text": "Good morning.",
    "language": "en",
    "duration": 3.0,
    "segments": [SEGMENT],
    **ENDING,
}
CAPTION = {"file": "a.jpg", "text": "a cup", "captions": ["a cup", "a red cup"], **ENDING}
SRT = "1\n00:00:01,000 --> 00:00:02,500\nGood morning.\n\n"


@pytest.fixture
def save(tmp_path):
    def save(*records, name="saved.json", **style):
        (tmp_path / name).write_text("".join(json.dumps(each, **style) + "\n" for each in records))
        return tmp_path / name

    return save


@pytest.mark.parametrize("indent", [None, 2])
def test_the_first_releases_json_becomes_subtitles(run, save, indent):
    status, out, said = run("convert", save(TRANSCRIPT, indent=indent), "--format", "srt")
    assert (status, out) == (0, SRT)
    assert "without --word-timestamps" in said


def test_live_segments_make_one_transcript(run, save):
    later = SEGMENT | {"file": "-", "start": 9, "end": 10, "text": " Goodbye."}
    assert run("convert", save(SEGMENT, later)) == (0, "Good morning. Goodbye.\n", "")


def test_a_correction_in_a_segment_reaches_the_subtitles(run, save):
    words = [{"word": " God", "start": 1, "end": 2}, {"word": " morning.", "start": 2, "end": 2.5}]
    edited = save(TRANSCRIPT | {"segments": [SEGMENT | {"words": words}]})
    assert run("convert", edited, "--format", "srt") == (0, SRT, "")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_that_windows_saved_is_read(run, tmp_path, encoding):
    saved = tmp_path / "A.JSON"
    saved.write_text(json.dumps(TRANSCRIPT, indent=2), encoding, newline="\r\n")
    assert run("convert", saved, "--output-dir", tmp_path)[0] == 0
    assert (tmp_path / "A.txt").read_text() == "Good morning.\n"


def test_results_that_another_tool_gathered_in_a_list_are_read(run, save):
    assert run("convert", save([TRANSCRIPT])) == (0, "Good morning.\n", "")


@pytest.mark.parametrize(
    ("first", "second", "text"),
    [(" Good", "morning.", "Good morning."), ("おはよう。", "8時です。", "おはよう。8時です。")],
)
def test_a_segment_that_was_typed_anew_does_not_run_into_the_last(run, save, first, second, text):
    segments = [SEGMENT | {"text": first}, SEGMENT | {"text": second}]
    assert run("convert", save(TRANSCRIPT | {"segments": segments}))[1] == f"{text}\n"


@pytest.mark.parametrize("record", [TRANSCRIPT, CAPTION])
def test_a_correction_in_the_whole_text_is_not_dropped_in_silence(run, save, record):
    status, out, said = run("convert", save(record | {"text": "Corrected."}))
    assert status == 0 and "Corrected" not in out and '"text" differs' in said


def test_the_results_of_a_run_are_named_after_their_inputs_inside_the_folder(run, save, tmp_path):
    saved = save(TRANSCRIPT, TRANSCRIPT | {"file": "talks/../../b.mp3"})
    assert run("convert", saved)[1].splitlines()[0] == "talks/a.mp3: Good morning."
    assert run("convert", saved, "--format", "srt")[0] == 2
    assert run("convert", saved, "--format", "srt", "--output-dir", tmp_path / "out")[0] == 0
    assert sorted(path.name for path in (tmp_path / "out").rglob("*.srt")) == [
        "a.mp3.srt",
        "b.mp3.srt",
    ]


def test_two_results_never_share_an_output(run, save, tmp_path):
    status, _, said = run("convert", save(TRANSCRIPT, TRANSCRIPT), "--output-dir", tmp_path)
    assert status == 1 and "a.mp3 has a result" in said


def test_captions_become_text_but_not_subtitles(run, save):
    assert run("convert", save(CAPTION)) == (0, "a cup\na red cup\n", "")
    status, _, said = run("convert", save(CAPTION), "--format", "vtt")
    assert status == 1 and "captions have no times" in said


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"RIFF\xff\xfe", "not JSON"),
        ('{"text": "café"}'.encode("cp1252"), "not saved as UTF-8"),
        (b'{"segments": [', "not JSON"),
        (b"[1]", "not what --format json writes"),
        (b'{"text": "Hi"}', "'segments' is missing"),
        (b'{"segments": [{"start": NaN, "end": 1, "text": "Hi"}]}', "must be a time"),
        (b'{"segments": [{"start": 0, "end": 1, "text": 7}]}', "'text' is missing or wrong"),
    ],
)
def test_a_bad_file_is_one_line_and_the_rest_are_converted(run, save, tmp_path, content, cause):
    (tmp_path / "bad.json").write_bytes(content)
    save(TRANSCRIPT, name="a.mp3.json")
    status, _, said = run("convert", tmp_path, "--output-dir", tmp_path)
    assert (status, said.count("\n")) == (1, 1)
    assert said.startswith(f"error: {tmp_path}/bad.json: ") and cause in said
    assert (tmp_path / "a.mp3.txt").read_text() == "Good morning.\n"
