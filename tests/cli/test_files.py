import os
from pathlib import Path

import pytest

from slotstream.cli import files


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def outputs(*arguments):
    found = files.find(arguments, files.IMAGES)
    return [str(files.output_path(Path(), name, "txt")) for name in found.files.values()]


def test_files_that_share_a_name_or_a_stem_get_their_own_outputs(tmp_path):
    touch(tmp_path, "a/talk.mp3", "a/talk.wav", "b/talk.mp3")
    expected = ["a/talk.mp3.txt", "a/talk.wav.txt", "b/talk.mp3.txt"]
    assert outputs(tmp_path) == expected
    assert outputs(tmp_path / "a", tmp_path / "b/talk.mp3") == expected


def test_a_file_that_is_named_twice_is_taken_once_and_stays_inside(tmp_path, monkeypatch):
    touch(tmp_path, "a/talk.mp3", "b/other.mp3")
    monkeypatch.chdir(tmp_path / "b")
    assert outputs(Path("../a"), Path("../a/talk.mp3"), tmp_path / "a") == ["talk.mp3.txt"]


def test_only_what_is_plainly_something_else_is_passed_over(tmp_path):
    touch(tmp_path, "A.MP3", "no-extension", "x.dat", "cover.JPG", "A.srt", ".DS_Store", "._A.MP3")
    (tmp_path / "loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    found = files.find([tmp_path], files.IMAGES)
    assert [path.name for path in found.files] == ["A.MP3", "no-extension", "x.dat"]
    assert [path.name for path in found.passed_over] == ["A.srt", "cover.JPG", "loop", "pipe"]


def test_a_failed_write_leaves_the_old_output_and_nothing_else(tmp_path, monkeypatch):
    def full(_):
        raise OSError("no space")

    output = tmp_path / "talk.txt"
    files.write_atomically(output, "old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="no space"):
        files.write_atomically(output, "new")
    assert (list(tmp_path.iterdir()), output.read_text()) == ([output], "old")
