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
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

import torch

from benchmarks.gpu import device as on_device
from benchmarks.gpu.cases import CASES, Case, Shapes
from benchmarks.gpu.serving import GATEWAYS, Served, load, server_for
from benchmarks.peers.install import ROOT
from benchmarks.results import Table, Target, target
from benchmarks.tables import markdown, targets_table

T = TypeVar("T")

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
        self.failures: list[str] = []
        self._cases = cases
        self._device = device
        self._seconds = seconds
        self._scratch = scratch
        self._folders = {case.shapes: scratch / case.shapes.name for case in cases}
        self._began = time.monotonic()

    async def run(self, *, tests: bool) -> None:
        """Nothing is timed while anything else runs."""
        with contextlib.ExitStack() as stack, self._attempt("the steps"):
            workers = {shapes: stack.enter_context(Worker()) for shapes in self._folders}
            preparing = asyncio.gather(*(self._prepare(*each) for each in workers.items()))
            if tests and not await self._test():
                self.failures.append("the tests")
            await preparing
            await self._time_steps(workers)
        await self._time_peer(await self._serve())
        if self.targets:
            self._show(targets_table(self.targets))

    @contextlib.contextmanager
    def _attempt(self, name: str) -> Iterator[None]:
        """A part that fails does not stop the others."""
        try:
            yield
        except Exception:
            traceback.print_exc()
            self.failures.append(name)

    async def _test(self) -> bool:
        # Three at a time, of which each is mostly one core compiling.
        options = (
            "-m",
            "gpu",
            "-q",
            "--tb=short",
            "--numprocesses",
            "3",
            "--dist",
            "loadgroup",
            "tests/gpu",
        )
        command = sys.executable, "-m", "pytest", *options
        return await (await asyncio.create_subprocess_exec(*command, cwd=ROOT)).wait() == 0

    async def _prepare(self, shapes: Shapes, worker: Worker) -> None:
        folder = await worker.call(shapes.make, self._folders[shapes])
        await worker.call(on_device.prepare_steps, folder, self._device)

    async def _time_steps(self, workers: dict[Shapes, Worker]) -> None:
        rows = []
        for shapes, worker in workers.items():
            steps = await worker.call(on_device.time_steps, self._folders[shapes], self._device)
            for step in steps:
                times = [f"{1000 * each:.2f}" for each in (step.seconds, step.floor)]
                ratio = step.seconds / step.floor
                rows.append([shapes.name, str(step.rows), *times, f"{ratio:.1f}"])
                if step.rows == on_device.ROWS[-1]:
                    name = f"{shapes.name}, a step of {step.rows} rows over its floor"
                    self.targets.append(target(name, ratio, "at most", 2, "×"))
        title = f"A decode step, with memory that reads at {step.bandwidth / 1e12:.2f} TB/s"
        columns = ["Shapes of", "Rows", "ms", "Floor, ms", "Over the floor"]
        self._show(Table(title=title, columns=columns, rows=rows))

    async def _serve(self) -> dict[Case, Served]:
        servers = {
            shapes: server_for(shapes, folder, self._device, folder.with_suffix(".log"))
            for shapes, folder in self._folders.items()
        }
        served = {}
        async with contextlib.AsyncExitStack() as stack:
            starts = {}
            for shapes, server in servers.items():
                stack.push_async_callback(server.stop)
                starts[shapes] = asyncio.create_task(server.start())
            await asyncio.wait(starts.values())
            for case in self._cases:
                with self._attempt(case.name):
                    await starts[case.shapes]
                    file = case.file(self._scratch)
                    served[case] = await load(servers[case.shapes], case, file, self._seconds)
                    self._say(f"{case.name}: {served[case].rate:.1f} a second")
        return served

    async def _time_peer(self, served: dict[Case, Served]) -> None:
        rows = []
        with Worker() as worker:
            for case, ours in served.items():
                with self._attempt(f"transformers on {case.name}"):
                    where = self._folders[case.shapes], self._device, case.file(self._scratch)
                    work = case.tokens, min(_PEER_BATCH, case.shapes.slots)
                    peer = await worker.call(on_device.time_transformers, *where, *work)
                    rates = ours.rate, peer, ours.rate / peer
                    figures = (
                        f"{x:.1f}" for x in (*rates, ours.windows_per_batch, ours.rows_per_step)
                    )
                    rows.append([case.name, str(case.tokens), str(ours.streams), *figures])
                if case.target:
                    self.targets.append(target(case.name, ours.rate, "at least", case.target, "/s"))
        columns = ["Request", "Tokens", "Streams", "Slotstream", "transformers", "Ratio"]
        columns += ["Windows a batch", "Rows a step"]
        title = f"Requests a second, through {GATEWAYS} gateways"
        self._show(Table(title=title, columns=columns, rows=rows))

    def _show(self, table: Table) -> None:
        self._say(f"\n\n{markdown(table)}\n")

    def _say(self, text: str) -> None:
        print(f"[{time.monotonic() - self._began:.0f} s] {text}", flush=True)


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
        asyncio.run(benchmark.run(tests=cuda and not arguments.no_tests))
    if benchmark.failures:
        print(f"Failed: {'; '.join(benchmark.failures)}", file=sys.stderr)
    return bool(benchmark.failures)


if __name__ == "__main__":
    sys.exit(main())
