import json
import signal
import subprocess

import pytest

from tests.support import command
from tests.support.media import audio_bytes, clip_a, clip_b, pcm16, silence
from tests.support.subtitles import broken_limits, read_back


@pytest.fixture
def live(speech_server):
    started = []

    def start(*arguments):
        arguments = "-", "--live", "--server", speech_server.address, *arguments
        started.append(command.start("transcribe", *arguments, stdin=subprocess.PIPE))
        return started[-1]

    yield start
    for process in started:
        process.kill()


def say(process, *parts):
    process.stdin.write(b"".join(map(pcm16, parts)))
    process.stdin.flush()


def test_a_line_comes_at_each_pause_and_the_last_words_when_the_input_closes(live):
    process = live("--format", "json")
    say(process, clip_a(), silence(2))
    first = json.loads(process.stdout.readline())
    assert "morning train" in first["text"] and first["start"] < first["end"] < 5
    rest, said = process.communicate(pcm16(clip_b()))
    assert (process.returncode, said) == (0, b"")
    assert "beautiful" in json.loads(rest.splitlines()[-1])["text"]


def test_a_cue_comes_at_each_pause_without_waiting_for_the_next(live):
    process = live("--format", "srt")
    say(process, clip_a(), silence(2))
    first = b"".join(iter(process.stdout.readline, b"\n")) + b"\n"
    assert b"morning train" in first and b"rain." in first
    cues = read_back((first + process.communicate(pcm16(clip_b()))[0]).decode())
    assert "beautiful" in cues[-1].text and not broken_limits(cues)


def test_ctrl_c_closes_the_input_and_still_gives_the_last_words(live):
    process = live()
    say(process, clip_b())  # More than a pipe holds, so the command is reading when this returns.
    process.send_signal(signal.SIGINT)
    assert process.wait() == 0
    assert b"beautiful" in process.stdout.read()


def test_a_file_with_a_header_is_refused_and_not_heard_as_noise(live):
    process = live()
    printed, said = process.communicate(audio_bytes(clip_a(), rate=44_100))
    assert (process.returncode, printed, said.count(b"\n")) == (2, b"", 1)
    assert b"raw samples" in said


def test_a_pause_is_refused_for_a_file():
    process = command.start("transcribe", "samples/speech.flac", "--silence-seconds", "0.5")
    assert b"needs --live" in process.communicate()[1]
    assert process.returncode == 2


def test_input_without_speech_is_met_with_the_format_that_was_expected(live):
    printed, said = live().communicate(pcm16(silence(1)))
    assert printed == b""
    assert b"pcm_s16le at 16000 Hz" in said
