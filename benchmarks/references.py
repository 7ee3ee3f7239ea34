"""Transcripts that are slow to make, kept under .venv-bench/. Delete them to have them redone."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path

from benchmarks.data import Sample
from benchmarks.peers.install import CACHE
from benchmarks.workload import Send
from slotstream.cli.load import Reply, run_load


async def reference_texts(
    name: str,
    samples: Sequence[Sample],
    start: Callable[[], AbstractAsyncContextManager[Send]],
    streams: int,
) -> list[str]:
    """Starts the program only if a text is missing. An interrupted run keeps what it made."""
    folder = CACHE / "references" / name
    folder.mkdir(parents=True, exist_ok=True)

    def path(sample: Sample) -> Path:
        return folder / f"{hashlib.sha256(sample.path.read_bytes()).hexdigest()[:16]}.txt"

    if missing := [sample for sample in samples if not path(sample).exists()]:
        async with start() as send:

            async def keep(sample: Sample) -> Reply:
                reply = await send(sample)
                path(sample).write_text(reply.text, "utf-8")
                return reply

            await run_load(keep, missing, streams)
    return [path(sample).read_text("utf-8") for sample in samples]
