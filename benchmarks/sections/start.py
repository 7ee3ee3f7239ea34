"""How soon a server is ready when it has been started before."""

from benchmarks.data import Data
from benchmarks.machine import Machine
from benchmarks.results import Findings, target
from benchmarks.server import Setup
from benchmarks.task import BASE


async def measure(machine: Machine, data: Data) -> Findings:
    async with machine.serving(Setup((BASE,))) as server:
        await server.stop()
        await server.start()
        seconds = server.start_seconds
    return Findings(
        targets=[target("A second start with whisper-base", seconds, "at most", 30, " s")]
    )
