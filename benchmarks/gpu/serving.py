"""Loads a real `slotstream serve` from several client processes, through gRPC."""

import asyncio
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu.cases import CLIP, PHOTO, Case, Shapes
from benchmarks.peers.catalogue import CORES
from benchmarks.server import Server, Setup
from slotstream import Client

# The replica takes about three cores, and a gateway has twice the work of a client.
GATEWAYS = max(CORES // 2, 1)
_CLIENT_PROCESSES = max(CORES // 4, 1)


@dataclass(frozen=True)
class Served:
    rate: float  # requests a second
    streams: int
    windows_per_batch: float
    rows_per_step: float


def server_for(shapes: Shapes, folder: Path, device: str, log: Path) -> Server:
    setup = Setup(
        (str(folder),),
        device=device,
        executor="thread",
        gateways=GATEWAYS,
        compile=device == "cuda",
        cached_tail=shapes.cached_tail,
        slots=shapes.slots,
        self_slots=shapes.slots,
    )
    return Server(setup, log)


async def load(server: Server, case: Case, file: Path, seconds: float) -> Served:
    """Counts requests that end in `seconds`, once half as long has brought a steady state."""
    # A quarter more than there are slots, for the requests that are in a gateway.
    streams = -(-case.shapes.slots * 5 // (4 * _CLIENT_PROCESSES))
    loop, spawn = asyncio.get_running_loop(), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(_CLIENT_PROCESSES, spawn) as pool:

        async def send(streams: int, until: float) -> list[float]:
            arguments = server.address, file, case.tokens, streams, until
            calls = (
                loop.run_in_executor(pool, _send, *arguments) for _ in range(_CLIENT_PROCESSES)
            )
            return [end for ends in await asyncio.gather(*calls) for end in ends]

        await send(streams, until=0)  # One request each, so that every process has started.
        before, start = await server.replica(), time.time() + seconds / 2
        ends = await send(streams, until=start + seconds)
    after = await server.replica()

    if warnings := [*after.encoder.warnings, *after.decoder.warnings]:
        raise RuntimeError(f"the server is on a slow path: {warnings[0]}")
    windows = after.encoder.windows - before.encoder.windows
    tail_windows = after.encoder.tail_windows - before.encoder.tail_windows
    rows = after.decoder.rows - before.decoder.rows
    expected = len(ends), len(ends) * (case.shapes.cached_tail and file == CLIP)
    if (windows, tail_windows) != expected or rows < case.tokens * len(ends):
        work = f"{windows} windows, {tail_windows} with the cached tail, and {rows} rows"
        raise RuntimeError(f"{len(ends)} requests of {case.tokens} tokens took {work}")
    return Served(
        rate=sum(start <= end < start + seconds for end in ends) / seconds,
        streams=streams * _CLIENT_PROCESSES,
        windows_per_batch=windows / (after.encoder.batches - before.encoder.batches),
        rows_per_step=rows / (after.decoder.steps - before.decoder.steps),
    )


def _send(address: str, file: Path, tokens: int, streams: int, until: float) -> list[float]:
    """Returns when each request ended. Each stream has a connection of its own."""

    def stream(_: int) -> list[float]:
        ends: list[float] = []
        with Client(address) as client:
            while not ends or ends[-1] < until:
                if file == PHOTO:
                    client.caption(file, min_new_tokens=tokens, max_new_tokens=tokens)
                else:  # Random text would fail every safeguard, and random timestamps skip audio.
                    client.transcribe(
                        file,
                        language="en",
                        timestamps=False,
                        fallback=False,
                        min_new_tokens=tokens,
                        max_new_tokens=tokens,
                    )
                ends.append(time.time())
        return ends

    with ThreadPoolExecutor(streams) as threads:
        return [end for ends in threads.map(stream, range(streams)) for end in ends]
