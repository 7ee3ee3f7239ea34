"""Runs `slotstream` as a user does, and checks what must hold after any fault."""

import io
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import wave
from pathlib import Path

import av
import numpy as np
import psutil

from slotstream import Client, Done, Segment, TextDelta

ROOT = Path(__file__).parents[2]
SPEECH = ROOT / "samples" / "speech.flac"
MODEL = "openai/whisper-tiny"
COMMAND = [sys.executable, "-m", "slotstream"]
# Exact, quick to start, and with every window encoded afresh.
TINY = [
    *("--model", f"tiny={MODEL}", "--device", "cpu", "--precision", "float32"),
    *("--no-compile", "--no-reuse", "--threads", "1", "--port", "0", "--http-port", "0"),
]
KEYS = {"SLOTSTREAM_API_KEYS": "user-key", "SLOTSTREAM_ADMIN_KEY": "admin-key"}
READY = re.compile(r"^Slotstream is ready: gRPC on (\S+), HTTP on (\S+)$", re.MULTILINE)


class Server:
    """A warm `slotstream serve` of whisper-tiny, with keys."""

    def __init__(self, log, *options, **environment):
        self._log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(
                [*COMMAND, "serve", *TINY, "--hang-seconds", "10", *options],
                env=os.environ | KEYS | environment,
                stdout=file,
                stderr=file,
            )
        eventually(lambda: READY.search(self.log()) or self.process.poll() is not None, 180)
        assert self.process.poll() is None, self.log()
        self.address, self.http = READY.search(self.log()).groups()
        self.client = Client(self.address, api_key="user-key", timeout=120)
        self.admin = Client(self.address, api_key="admin-key", timeout=120)

    def log(self):
        return self._log.read_text()

    def replica(self):
        return self.admin.stats().replicas[0]

    def restarted(self, restarts):
        replica = self.replica()
        return replica.ready and replica.restarts == restarts


def slotstream(*arguments, **environment):
    return subprocess.run(
        [*COMMAND, *arguments], env=os.environ | environment, capture_output=True, text=True
    )


def the_error(run):
    """The one line that a failed command ends with."""
    assert run.returncode == 1, run.stderr
    assert run.stdout == ""
    *progress, error = run.stderr.splitlines()
    assert all(" INFO " in line for line in progress), run.stderr
    assert error.startswith("error: ")
    return error


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"not within {seconds} s"
        time.sleep(0.1)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def living(prefix=""):
    """In a PID namespace: the processes that the tests have started, by their title."""
    found = []
    for process in psutil.process_iter(["cmdline"]):
        title = " ".join(process.info["cmdline"] or []).strip()
        if title and title.startswith(prefix) and process.pid not in (1, os.getpid()):
            found.append(process)
    return found


def assert_nothing_is_left():
    eventually(lambda: not living(), 15)
    assert not list(Path(tempfile.gettempdir()).glob("slotstream-*"))
    assert not list(Path("/dev/shm").iterdir())


def long_recording(repeats):
    """The sample, once in each 30 s, so that each repeat is a window of its own."""
    with av.open(SPEECH) as container:
        clip = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
    assert clip.dtype == np.int16
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, 16000, 0, "NONE", ""))
        writer.writeframes(np.tile(np.pad(clip, (0, 30 * 16000 - len(clip))), repeats).tobytes())
    return file.getvalue()


def timed_tokens(segments):
    return [(segment.start, segment.end, segment.tokens) for segment in segments]


def transcribe(client, audio=SPEECH):
    return timed_tokens(client.transcribe(audio, language="en").segments)


def transcribe_through(fault, client, audio):
    """Calls `fault` when the first text arrives."""
    events = []
    for event in client.transcribe_stream(audio, language="en"):
        if isinstance(event, TextDelta) and not any(isinstance(e, TextDelta) for e in events):
            fault()
        events.append(event)
    assert [event for event in events if isinstance(event, Done)] == [events[-1]]
    return timed_tokens(event for event in events if isinstance(event, Segment))


def assert_sound(client, admin, reference):
    """Every request has ended once, no slot is leased, and the reference gives its tokens."""
    assert transcribe(client) == reference
    eventually(lambda: not admin.list_slots() and not admin.list_requests(), 10)
    stats = admin.stats()
    for gateway in stats.gateways:
        assert gateway.running_requests == 0
        assert sum(gateway.ended_requests.values()) == gateway.started_requests
    ready = [replica for replica in stats.replicas if replica.ready]
    assert ready
    for replica in ready:
        for slots in (replica.cache.cross_slots, replica.cache.self_slots):
            assert slots.free + slots.cached == slots.total > 0
