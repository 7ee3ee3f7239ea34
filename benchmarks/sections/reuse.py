"""A second prompt on an image that the cache still holds."""

from functools import partial

from benchmarks.data import Data, spread
from benchmarks.machine import Machine
from benchmarks.results import Findings, Table, target
from benchmarks.server import Setup
from benchmarks.task import BLIP
from slotstream.cli.load import percentile, run_load

_IMAGES = 5
_PROMPTS = {"First": "a photograph of", "Second": "this picture shows"}


async def measure(machine: Machine, data: Data) -> Findings:
    images = spread(data.read("images"), _IMAGES)
    seconds, rows = {}, []
    async with machine.serving(Setup((BLIP,), reuse=True)) as server:
        for turn, prompt in _PROMPTS.items():
            before = await server.replica()
            load = await run_load(partial(server.caption, prompt=prompt), images, streams=1)
            passes = (await server.replica()).encoder.windows - before.encoder.windows
            seconds[turn] = percentile(load.latencies, 50)
            rows.append([turn, prompt, f"{seconds[turn]:.2f}", str(passes)])

    table = Table(
        title=f"Two prompts on each of {len(images)} images, with reuse on",
        columns=["Request", "Prompt", "Median seconds", "Encoder passes"],
        rows=rows,
    )
    gain = seconds["First"] / seconds["Second"]
    name = "A second prompt on an image, over the first"
    return Findings(tables=[table], targets=[target(name, gain, "at least", 4, "×")])
