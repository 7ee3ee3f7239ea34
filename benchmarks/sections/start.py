"""The time to a first answer with empty caches, and how soon a second start is ready."""

import tempfile
import time
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

from benchmarks import conditions
from benchmarks.data import Data
from benchmarks.machine import Machine
from benchmarks.peers.install import ROOT
from benchmarks.results import Findings, Table, target
from benchmarks.server import Server, Setup
from benchmarks.task import BASE, BLIP

_DEFAULT_MODELS = (BASE, BLIP)


async def measure(machine: Machine, data: Data) -> Findings:
    async with machine.serving(Setup((BASE,))) as server:
        await server.stop()
        await server.start()
        second = server.start_seconds
    checkouts = [ROOT, data.other_checkout] if data.other_checkout else [ROOT]
    async with machine.idle("first starts"):
        firsts = [await _first_start(checkout, machine.logs, data) for checkout in checkouts]

    commits = list(map(conditions.commit, checkouts))
    table = Table(
        title="A first start of whisper-base and BLIP-large, with empty caches",
        columns=["Commit", "Ready, s", "A transcript and a caption, s"],
        rows=[
            [commit, f"{ready:.1f}", f"{answered:.1f}"]
            for commit, (ready, answered) in zip(commits, firsts, strict=True)
        ],
    )
    targets = [target("A second start with whisper-base", second, "at most", 30, " s")]
    if data.other_checkout:
        (_, ours), (_, other) = firsts
        name = f"First answers with empty caches, sooner than {commits[1]}'s"
        targets.append(target(name, other / ours, "at least", 3, "×"))
    again = Table(
        title="A second start of whisper-base", columns=["Ready, s"], rows=[[f"{second:.1f}"]]
    )
    return Findings(tables=[table, again], targets=targets)


async def _first_start(checkout: Path, logs: Path, data: Data) -> tuple[float, float]:
    """Seconds until the server is ready, and until both models have answered."""
    # A short name: Ray's sockets are in it, and their paths may have only 107 bytes.
    with tempfile.TemporaryDirectory(prefix="") as empty:
        caches = {
            "XDG_CACHE_HOME": empty,
            "TORCHINDUCTOR_CACHE_DIR": f"{empty}/inductor",
            "TMPDIR": empty,  # torch keeps its precompiled headers there.
            "HF_HUB_CACHE": HF_HUB_CACHE,  # The models stay downloaded.
        }
        log = logs / f"first-start-{conditions.commit(checkout)}.log"
        server = Server(Setup(_DEFAULT_MODELS), log, checkout, caches)
        began = time.monotonic()
        try:
            await server.start()
            await server.transcribe(data.shortest_clip())
            await server.caption(data.read("images")[0])
            return server.start_seconds, time.monotonic() - began
        finally:
            await server.stop()
