"""Runs the GPU tests, times the decode step, and loads the whole server beside transformers.

The models have random weights of the real shapes. With --device cpu they are tiny, which only
shows that the benchmark works.
"""

import argparse
import asyncio
import contextlib
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

import torch

from benchmarks.gpu import device as on_device
from benchmarks.gpu.cases import CASES, Case, Shapes
from benchmarks.gpu.serving import GATEWAYS, load, server_for
from benchmarks.peers.install import ROOT
from benchmarks.results import Table, Target, target
from benchmarks.tables import markdown, targets_table

T = TypeVar("T")

_TARGET_ROWS = 32
_PEER_BATCH = 64


class Worker(ProcessPoolExecutor):
    """A process of its own, whose end gives the device's memory back."""

    def __init__(self) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"))

    async def call(self, function: Callable[..., T], *arguments: object) -> T:
        return await asyncio.wrap_future(self.submit(function, *arguments))


class Benchmark:
    def __init__(self, cases: Sequence[Case], device: str, seconds: float, scratch: Path) -> None:
        self.targets: list[Target] = []
        self._cases = cases
        self._device = device
        self._seconds = seconds
        self._scratch = scratch
        self._folders = {case.shapes: scratch / case.shapes.name for case in cases}
        self._began = time.monotonic()

    async def run(self, *, tests: bool) -> bool:
        """Returns whether the tests passed. Nothing is timed while anything else runs."""
        with contextlib.ExitStack() as stack:
            workers = {shapes: stack.enter_context(Worker()) for shapes in self._folders}
            preparing = asyncio.gather(*(self._prepare(*each) for each in workers.items()))
            passed = not tests or await self._test()
            await preparing
            await self._time_steps(workers)
        await self._time_requests()
        if self.targets:
            self._show(targets_table(self.targets))
        return passed

    async def _test(self) -> bool:
        # Three at a time, of which each is mostly one core compiling.
        options = "-m", "gpu", "-q", "--numprocesses", "3", "--dist", "loadgroup", "tests/gpu"
        command = sys.executable, "-m", "pytest", *options
        return await (await asyncio.create_subprocess_exec(*command, cwd=ROOT)).wait() == 0

    async def _prepare(self, shapes: Shapes, worker: Worker) -> None:
        folder = await worker.call(shapes.make, self._folders[shapes])
        await worker.call(on_device.prepare_steps, folder, self._device, shapes.slots)

    async def _time_steps(self, workers: dict[Shapes, Worker]) -> None:
        rows = []
        for shapes, worker in workers.items():
            arguments = self._folders[shapes], self._device, shapes.slots
            for step in await worker.call(on_device.time_steps, *arguments):
                times = [f"{1000 * each:.2f}" for each in (step.seconds, step.floor)]
                ratio = step.seconds / step.floor
                rows.append([shapes.name, str(step.rows), *times, f"{ratio:.1f}"])
                if step.rows == _TARGET_ROWS:
                    name = f"{shapes.name}, a step of {step.rows} rows over its floor"
                    self.targets.append(target(name, ratio, "at most", 2, "×"))
        title = f"A decode step, with memory that reads at {step.bandwidth / 1e12:.2f} TB/s"
        columns = ["Shapes of", "Rows", "ms", "Floor, ms", "Over the floor"]
        self._show(Table(title=title, columns=columns, rows=rows))

    async def _time_requests(self) -> None:
        servers = {
            case: server_for(
                case, self._folders[case.shapes], self._device, self._scratch / f"{number}.log"
            )
            for number, case in enumerate(self._cases)
        }
        served, rows = {}, []
        async with contextlib.AsyncExitStack() as stack:
            for server in servers.values():
                stack.push_async_callback(server.stop)
            await asyncio.gather(*(server.start() for server in servers.values()))
            for case, server in servers.items():
                served[case] = await load(server, case, case.file(self._scratch), self._seconds)
                await server.stop()
        with Worker() as worker:
            for case, ours in served.items():
                work = case.file(self._scratch), case.tokens, min(_PEER_BATCH, case.shapes.slots)
                where = self._folders[case.shapes], self._device
                peer = await worker.call(on_device.time_transformers, *where, *work)
                figures = (
                    ours.rate,
                    peer,
                    ours.rate / peer,
                    ours.windows_per_batch,
                    ours.rows_per_step,
                )
                rows.append(
                    [case.name, str(case.tokens), str(ours.streams), *(f"{x:.1f}" for x in figures)]
                )
                if case.target:
                    self.targets.append(target(case.name, ours.rate, "at least", case.target, "/s"))
        columns = ["Request", "Tokens", "Streams", "Slotstream", "transformers", "Ratio"]
        columns += ["Windows a batch", "Rows a step"]
        title = f"Requests a second, through {GATEWAYS} gateways"
        self._show(Table(title=title, columns=columns, rows=rows))

    def _show(self, table: Table) -> None:
        print(f"\n{markdown(table)}\n\n({time.monotonic() - self._began:.0f} s so far)", flush=True)


def main() -> int:
    names = list(dict.fromkeys(case.shapes.name for case in CASES))
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help=f"of {', '.join(names)}; default: all")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--seconds", type=float, default=6, help="how long each load is counted for")
    add("--no-tests", action="store_true", help="leave out the GPU tests")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.models if name not in names]:
        parser.error(f"there is no model {unknown[0]!r}; choose from {', '.join(names)}")
    cases = [case for case in CASES if case.shapes.name in (arguments.models or names)]
    if cuda := arguments.device == "cuda":
        if not torch.cuda.is_available():
            parser.error("there is no CUDA device; --device cpu tries the benchmark without one")
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, float16", flush=True)
    else:
        cases = [case.for_a_cpu() for case in cases]
    with tempfile.TemporaryDirectory(prefix="slotstream-bench-") as scratch:
        benchmark = Benchmark(cases, arguments.device, arguments.seconds, Path(scratch))
        return 0 if asyncio.run(benchmark.run(tests=cuda and not arguments.no_tests)) else 1


if __name__ == "__main__":
    sys.exit(main())
