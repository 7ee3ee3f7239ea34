"""`transcribe` and `caption` on files and folders."""

import functools
import json
import os
import pty
import re
import shutil
import signal
import socket
import subprocess
import threading

import pytest

from slotstream import Client
from tests.support import command
from tests.support.media import PHOTO, SPEECH, audio_bytes, clip_a, clip_b, silence
from tests.support.stack import eventually

HOSTILE = "[bold red]x[blink] \x1b]0;owned\x07 \udcff é.flac"


@pytest.fixture(scope="module")
def text(speech_client):
    return speech_client.transcribe(SPEECH).text


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def test_a_pipe_gets_only_the_final_text(transcribe, text):
    assert transcribe(SPEECH) == (0, f"{text}\n", "")


def test_a_recording_without_speech_is_said_to_have_none(transcribe, tmp_path):
    (path := tmp_path / "quiet.wav").write_bytes(audio_bytes(silence(2)))
    assert transcribe(path) == (0, "\n", f"warning: {path}: no speech was found\n")


def test_the_http_port_is_told_from_the_grpc_port(run, speech_server):
    status, _, said = run("models", "--server", speech_server.http_address)
    assert status == 3
    assert "its HTTP port" in said


def test_a_recording_may_come_from_standard_input(speech_server, text):
    process = command.start(
        "transcribe", "-", "--server", speech_server.address, stdin=subprocess.PIPE
    )
    assert process.communicate(SPEECH.read_bytes()) == (f"{text}\n".encode(), b"")


def test_a_terminal_shows_text_as_it_comes_and_no_escape_from_a_name(speech_server, tmp_path):
    shutil.copy(SPEECH, tmp_path / HOSTILE)
    ours, theirs = pty.openpty()
    process = command.start(
        *("transcribe", SPEECH, HOSTILE, "--server", speech_server.address),
        stdout=theirs,
        stderr=theirs,
        cwd=tmp_path,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "240", "NO_COLOR": ""},
    )
    os.close(theirs)
    shown = b""
    with os.fdopen(ours, "rb", buffering=0) as screen, pytest.raises(OSError):  # EIO, at its end.
        while True:
            shown += screen.read(4096)
    assert process.wait() == 0
    assert re.search(rb"\x1b\[2m *The", shown), "no provisional text"
    assert b"0/2" in shown, "no progress bar"
    assert b"[bold red]x[blink] \\x1b]0;owned\\x07" in shown
    assert b"\x1b]0" not in shown


def test_json_has_one_object_a_line_in_the_order_of_the_arguments(transcribe, text, tmp_path):
    odd = shutil.copy(SPEECH, tmp_path / HOSTILE)
    (tmp_path / "short").write_bytes(audio_bytes(clip_a()))
    status, out, _ = transcribe(odd, tmp_path / "short", "--format", "json", "--word-timestamps")
    first, second = map(json.loads, out.splitlines())
    assert (status, first["file"], first["text"]) == (0, str(odd), text)
    assert second["segments"][0]["words"][1]["word"] == " morning"


def test_subtitles_keep_to_the_line_width(transcribe):
    _, out, _ = transcribe(SPEECH, "--format", "vtt", "--max-line-width", "20")
    header, *lines = (line for line in out.splitlines() if line and "-->" not in line)
    assert header == "WEBVTT" and len(lines) > 6 and max(map(len, lines)) <= 20


def test_bad_files_are_reported_while_the_rest_finish(transcribe, text, tmp_path):
    folder, out = tmp_path / "in", tmp_path / "out"
    (folder / "week 2").mkdir(parents=True)
    shutil.copy(SPEECH, folder / "week 2/talk.flac")
    (folder / "broken.mp3").write_text("not audio")
    (folder / "gone.mp3").symlink_to("nowhere")
    status, printed, said = transcribe(folder, "--output-dir", out, "--concurrency", "1")
    assert (status, printed) == (1, "")
    assert contents(out) == {"week 2/talk.flac.txt": f"{text}\n".encode()}
    gone, broken, summary = said.splitlines()
    assert gone == f"error: {folder}/gone.mp3: No such file or directory"
    assert broken.startswith(f"error: {folder}/broken.mp3: ")
    assert summary == "1 done, 0 skipped, 2 failed"


@pytest.mark.parametrize("format", ["srt", "json"])
def test_a_run_that_is_killed_and_run_again_gives_the_same_files(
    transcribe, speech_server, tmp_path, format
):
    folder, whole, broken = tmp_path / "in", tmp_path / "whole", tmp_path / "broken"
    folder.mkdir()
    for number in range(6):
        (folder / f"{number}.wav").write_bytes(audio_bytes((clip_a, clip_b)[number % 2]()))
    arguments = folder, "--format", format, "--skip-existing", "--output-dir"
    assert transcribe(*arguments, whole)[0] == 0

    process = command.start(
        "transcribe", *arguments, broken, "--server", speech_server.address, "--concurrency", "1"
    )
    eventually(lambda: len(list(broken.glob(f"*.{format}"))) >= 2)
    process.kill()
    process.communicate()
    kept = len(list(broken.glob(f"*.{format}")))
    assert kept < 6
    status, _, said = transcribe(*arguments, broken)
    assert (status, said) == (0, f"{6 - kept} done, {kept} skipped, 0 failed\n")
    assert contents(broken) == contents(whole)
    speech_server.wait_idle()


def test_a_warming_and_then_a_busy_server_is_waited_for(stack, text):
    models, stop = stack.models[:1], threading.Event()
    with stack.gateway(models, replicas=[], max_requests=1) as server:
        process = command.start("transcribe", SPEECH, "--server", server.address, text=True)
        assert "warming up" in process.stderr.readline()
        with Client(server.address) as client:
            process.send_signal(signal.SIGSTOP)  # So that the other call gets the one place.
            server.publish([stack.replica(models[0]).record])
            server.run(server.running.wait_ready())
            other = client.transcribe_live(iter(stop.wait, True))
            next(other)
            process.send_signal(signal.SIGCONT)
            assert "queue is full" in process.stderr.readline()
            stop.set()
            assert process.communicate() == (f"{text}\n", "")


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["--model", "absent"], 3, "'absent' is not served"),
        (["--language", "klingon"], 3, "klingon"),
        (["--format", "doc"], 2, "'doc' is not one of"),
        (["--format", "srt"], 2, "need --output-dir"),
        (["--format", "doc", "--format", "json"], 2, "'doc' is not one of"),
        (["--format", "text", "--format", "json"], 2, "2 formats need --output-dir"),
        (["--max-lines", "0"], 2, "--max-lines must be from 1"),
        (["--min-gap", "nan"], 2, "--min-gap must be from 0"),
        (["--start", "1:75"], 2, "--start must be a time"),
        (["--start", "1:00", "--end", "59"], 2, "--end must be after"),
        (["--channel-name", "Ann"], 2, "needs --split-channels"),
        ([""], 2, "name is empty"),
        (["--skip-existing"], 2, "needs --output-dir"),
        (["--tls-ca", "absent.pem"], 1, "absent.pem: No such file"),
    ],
)
def test_what_every_file_would_meet_is_told_once(transcribe, arguments, status, cause):
    stopped, printed, said = transcribe(SPEECH, PHOTO, *arguments)
    assert (stopped, printed, said.count("\n")) == (status, "", 1)
    assert said.startswith("error: ") and cause in said


def test_a_file_past_the_size_limit_fails_alone(run, stack, tmp_path, text):
    (tmp_path / "large.wav").write_bytes(bytes(2_000_000))
    with stack.gateway(stack.models[:1], max_upload_bytes=1_000_000) as server:
        status, out, said = run(
            "transcribe", tmp_path / "large.wav", SPEECH, "--server", server.address
        )
    assert (status, out) == (1, f"{SPEECH}: {text}\n")
    assert "large.wav: the file is larger than the limit" in said


def test_an_absent_server_is_one_line(run):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{held.getsockname()[1]}"
        status, _, said = run("caption", PHOTO, "--server", address, "--wait", "0.1")
    assert (status, said.count("\n")) == (3, 1)
    assert said.startswith(f"error: cannot reach a server at {address}")


def test_a_missing_file_is_told_before_any_service_starts(run):
    assert run("caption", "absent.jpg") == (1, "", "error: absent.jpg: No such file or directory\n")


def test_each_prompt_gives_a_line_of_caption(run, server):
    prompts = "--prompt", "a photograph of", "--prompt", "this is"
    status, out, _ = run("caption", PHOTO, *prompts, "--server", server.address)
    first, second = out.splitlines()
    assert status == 0 and first.startswith("a photograph of") and second.startswith("this is")


def test_without_a_server_the_library_is_used(text):
    arguments = "--model", "openai/whisper-tiny", "--device", "cpu", "--precision", "float32"
    # A server's variables in the same shell do not reach the private one.
    variables = {"SLOTSTREAM_PORT": "none", "SLOTSTREAM_API_KEYS": "other"}
    process = command.start("transcribe", SPEECH, *arguments, env=os.environ | variables, text=True)
    printed, said = process.communicate()
    assert (process.returncode, printed) == (0, f"{text}\n"), said
    assert "whisper-tiny" in said and "Traceback" not in said


def test_ctrl_c_does_not_wait_for_a_download(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        hub = {
            "HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "127.0.0.1",
        }
        # A suite that runs in a shell's background ignores SIGINT, and so would its children.
        heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        process = command.start("transcribe", SPEECH, env=os.environ | hub, preexec_fn=heed)
        try:
            silent_hub.settimeout(120)
            with silent_hub.accept()[0]:
                process.send_signal(signal.SIGINT)
                assert process.communicate(timeout=30) == (b"", b"")
        finally:
            process.kill()
    assert process.returncode == 130


def test_a_model_that_cannot_be_loaded_is_one_line(tmp_path):
    process = command.start("caption", PHOTO, "--model", tmp_path, text=True)
    printed, said = process.communicate()
    assert (process.returncode, printed, said.count("\n")) == (1, "", 1)
    assert "config.json" in said
