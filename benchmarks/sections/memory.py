"""The memory of a busy whisper-base server with 16 slots."""

from benchmarks.data import Data, spread
from benchmarks.machine import Machine
from benchmarks.results import Findings, target
from benchmarks.server import Setup
from benchmarks.task import BASE, STREAMS
from benchmarks.usage import with_peak_memory
from slotstream.cli.load import run_load

_SLOTS = 16


async def measure(machine: Machine, data: Data) -> Findings:
    # With the longest clips, which need the most working memory.
    clips = sorted(data.read("speech"), key=lambda clip: -clip.seconds)
    async with machine.serving(Setup((BASE,), slots=_SLOTS)) as server:
        load = run_load(server.transcribe, spread(clips, _SLOTS + STREAMS), STREAMS)
        _, peak = await with_peak_memory(server.pid, load, interval=0.5)
    name = f"Peak memory of whisper-base with {_SLOTS} slots"
    return Findings(targets=[target(name, peak / 1e9, "at most", 3, " GB")])
