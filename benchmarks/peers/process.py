"""Starts a peer's process, and sends it requests as a client would to a server."""

import asyncio
import itertools
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict
from typing import Any

from benchmarks.data import Sample
from benchmarks.peers.catalogue import Layout, Peer
from benchmarks.peers.install import ROOT, peer_environment
from benchmarks.peers.worker import Options, Request
from slotstream.cli.load import Reply, run_load

_LONGEST_ANSWER = 16 << 20


class PeerProcess:
    def __init__(self, name: str, process: asyncio.subprocess.Process) -> None:
        self.pid = process.pid
        self._name = name
        self._process = process
        self._ids = itertools.count()
        self._waiting: dict[int, asyncio.Future[Reply]] = {}
        self._reader = asyncio.create_task(self._read())

    async def send(self, sample: Sample) -> Reply:
        assert self._process.stdin is not None
        request = Request(next(self._ids), str(sample.path), sample.language, sample.prompt)
        reply = self._waiting[request.id] = asyncio.Future()
        self._process.stdin.write(f"{json.dumps(asdict(request))}\n".encode())
        either: list[asyncio.Future[Any]] = [reply, self._reader]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not reply.done():
            raise RuntimeError(f"{self._name} ended before it answered for {sample.path.name}")
        return reply.result()

    async def _read(self) -> None:
        assert self._process.stdout is not None
        async for line in self._process.stdout:
            number, text, first_token_at = json.loads(line)
            self._waiting.pop(number).set_result(Reply(text.strip(), first_token_at))


@asynccontextmanager
async def running_peer(
    peer: Peer, layout: Layout, batch: int, warm_up: Sample | None
) -> AsyncIterator[PeerProcess]:
    """Gives the peer once it has loaded, and every worker has answered `warm_up`."""
    python, model = peer.prepare()
    options = Options(str(model), threads=layout.threads, batch=batch, **asdict(layout))
    process = await asyncio.create_subprocess_exec(
        *(python, "-m", f"benchmarks.peers.{peer.module}", json.dumps(asdict(options))),
        cwd=ROOT,
        env=peer_environment(),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        limit=_LONGEST_ANSWER,
    )
    try:
        assert process.stdout is not None
        if not await process.stdout.readline():
            raise RuntimeError(f"{peer.name} ended before it had loaded {model}")
        running = PeerProcess(peer.name, process)
        if warm_up:
            # The first request of each worker is never batched, so every worker gets one.
            await run_load(running.send, [warm_up] * layout.workers, layout.workers)
        yield running
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
