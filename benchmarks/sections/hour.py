"""Memory and time for recordings of 6 and of 60 minutes, on whisper-tiny."""

import numpy as np

from benchmarks.audio import RATE, read_audio
from benchmarks.data import Data
from benchmarks.machine import Machine
from benchmarks.results import Findings, Table, target
from benchmarks.server import Setup
from benchmarks.task import TINY
from benchmarks.usage import with_peak_memory
from slotstream.cli.load import run_load

_SECONDS = 360
_REPEATS = 10


async def measure(machine: Machine, data: Data) -> Findings:
    speech = np.concatenate([read_audio(sample.path) for sample in data.read("long")])
    # The longer recording repeats the shorter one, so that a minute of each is the same work.
    piece = np.resize(speech, RATE * (10 if data.limit else _SECONDS))
    recordings = [data.make(f"repeated-{count}", [piece] * count, "") for count in (1, _REPEATS)]

    seconds, peaks, rows = [], [], []
    async with machine.serving(Setup((TINY,))) as server:
        await server.transcribe(data.shortest_clip())
        for recording in recordings:
            work = run_load(server.transcribe, [recording], streams=1)
            load, peak = await with_peak_memory(server.pid, work, interval=0.5)
            seconds.append(load.seconds)
            peaks.append(peak)
            minutes, words = recording.seconds / 60, len(load.texts[0].split())
            rows.append([f"{minutes:.3g}", f"{load.seconds:.1f}", f"{peak / 1e6:.0f}", str(words)])

    table = Table(
        title="A recording, and the same ten times over, on whisper-tiny",
        columns=["Minutes of audio", "Seconds", "Peak memory, MB", "Words"],
        rows=rows,
    )
    more_memory = 100 * (peaks[1] / peaks[0] - 1)
    more_time = seconds[1] / seconds[0]
    return Findings(
        tables=[table],
        targets=[
            target("Ten times the audio, growth of peak memory", more_memory, "at most", 10, "%"),
            target("Ten times the audio, time taken", more_time, "at most", 1.1 * _REPEATS, "×"),
        ],
    )
