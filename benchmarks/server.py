"""A real `slotstream serve`, and a client of it."""

import asyncio
import os
import re
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.conditions import AVX2_LIMITS, is_limited_to_avx2
from benchmarks.data import Sample
from benchmarks.peers.install import ROOT
from benchmarks.task import MAX_CAPTION_TOKENS
from slotstream import AsyncClient
from slotstream.cli.load import Reply, read_reply
from slotstream.client.reports import ReplicaStats

_READY = re.compile(r"Slotstream is ready: gRPC on (\S+),")


@dataclass(frozen=True)
class Setup:
    """The settings that a benchmark changes. None leaves the server's default."""

    models: tuple[str, ...]
    device: str = "cpu"
    executor: str | None = None
    gateways: int | None = None
    reuse: bool = False
    precision: str | None = None
    compile: bool | None = None
    cached_tail: bool | None = None
    slots: int | None = None
    self_slots: int | None = None
    hang_seconds: int | None = None

    def changes(self) -> dict[str, str]:
        settings = asdict(self) | {"models": None}
        return {name: str(value).lower() for name, value in settings.items() if value is not None}

    def __str__(self) -> str:
        return " ".join([*self.models, *map("=".join, self.changes().items())])


class Server:
    address: str
    client: AsyncClient
    start_seconds: float

    def __init__(
        self,
        setup: Setup,
        log: Path,
        checkout: Path = ROOT,
        variables: dict[str, str] | None = None,
    ) -> None:
        self.setup = setup
        self._checkout = checkout
        self._variables = variables or {}
        self._log = log
        self._process: asyncio.subprocess.Process | None = None

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.returncode is None

    @property
    def pid(self) -> int:
        assert self._process is not None
        return self._process.pid

    async def start(self) -> None:
        """Returns once the server is ready. Each model is served under its source's name."""
        flags = ["--port", "0", "--http-port", "0"]
        for source in self.setup.models:
            flags += ["--model", f"{short_name(source)}={source}"]
        began = time.monotonic()
        with self._log.open("wb") as log:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "slotstream", "serve", *flags),
                cwd=self._checkout,
                env=self._environment(),
                stdout=log,
                stderr=log,
            )
        while not (ready := _READY.search(self._log.read_text(errors="replace"))):
            if not self.running:
                raise RuntimeError(f"the server did not start:\n{self._log.read_text()[-2000:]}")
            await asyncio.sleep(0.1)
        self.start_seconds = time.monotonic() - began
        self.address = ready[1]
        self.client = AsyncClient(self.address)

    async def wait_until_compiled(self) -> None:
        """A server answers before its steps are compiled, and compiling would take cores."""
        while self.setup.compile is not False:
            decoders = [replica.decoder for replica in (await self.client.stats()).replicas]
            if warnings := [warning for decoder in decoders for warning in decoder.warnings]:
                raise RuntimeError(f"the server is on a slow path: {warnings[0]}")
            if all(decoder.mode == "compiled" for decoder in decoders):
                return
            await asyncio.sleep(1)

    async def stop(self) -> None:
        if hasattr(self, "client"):
            await self.client.close()
        if self._process is not None and self.running:
            self._process.terminate()
            await self._process.wait()

    async def transcribe(self, sample: Sample) -> Reply:
        # The seed is for the fallback, which samples.
        events = self.client.transcribe_stream(sample.path, language=sample.language, seed=0)
        return await read_reply(events)

    async def word_starts(self, sample: Sample) -> list[tuple[str, float]]:
        transcript = await self.client.transcribe(
            sample.path, language=sample.language, word_timestamps=True, seed=0
        )
        return [(word.word, word.start) for word in transcript.words]

    async def caption(self, sample: Sample, prompt: str | None = None) -> Reply:
        return await read_reply(
            self.client.caption_stream(
                sample.path, prompt=prompt, max_new_tokens=MAX_CAPTION_TOKENS
            )
        )

    async def replica(self, source: str | None = None) -> ReplicaStats:
        """The counters of a model's replica; by default, of the first model's."""
        name = short_name(source or self.setup.models[0])
        return next(each for each in (await self.client.stats()).replicas if each.model == name)

    def _environment(self) -> dict[str, str]:
        ours = {f"SLOTSTREAM_{name.upper()}": text for name, text in self.setup.changes().items()}
        return environment(self._checkout) | ours | self._variables


def environment(checkout: Path) -> dict[str, str]:
    """Returns the variables with which a process runs this checkout, at its default settings."""
    kept = {name: text for name, text in os.environ.items() if "SLOTSTREAM_" not in name}
    kept["PYTHONPATH"] = f"{checkout}{os.pathsep}{checkout / 'protos'}"
    return kept | (AVX2_LIMITS if is_limited_to_avx2() else {})


def short_name(source: str) -> str:
    return source.rpartition("/")[2]
