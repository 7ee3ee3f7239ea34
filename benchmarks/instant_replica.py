"""A Whisper replica with no model, and a gateway process of any checkout in front of it."""

import asyncio
import contextlib
import itertools
import os
import sys
from collections.abc import AsyncIterator
from pathlib import Path

from cache_daemon.service import serve
from model_runtime.checkpoint import open_checkpoint
from model_runtime.families.whisper import WhisperSpec
from slotstream_protos.internal import cache_pb2, decoder_pb2, encoder_pb2
from slotstream_protos.v1 import admin_pb2

TEXT = (
    " The morning train left the station in heavy rain. Nobody on board seemed to mind, because"
    " the coffee was hot and the view was beautiful."
)
# The engine reports the first token at once, and then every 50 ms: ten steps of 5 ms on a GPU.
_TOKENS_PER_MESSAGE = 10
# Long enough for a message to leave before the next is made, as it does between real steps.
_MESSAGE_SECONDS = 0.002
_LOGPROB = -0.1
_TOKEN = "benchmark"


class _Cache:
    async def lease(self, _: object) -> AsyncIterator[cache_pb2.Granted]:
        yield cache_pb2.Granted(lease=cache_pb2.LeaseId(epoch="instant", generation=1))
        await asyncio.Future()

    async def get_stats(self, _: object) -> admin_pb2.CacheStats:
        return admin_pb2.CacheStats(self_slots=admin_pb2.SlotCounts(total=16))


class _Encoder:
    async def encode(self, _: object) -> encoder_pb2.EncodeResponse:
        return encoder_pb2.EncodeResponse(content=cache_pb2.EXACT)

    async def get_stats(self, _: object) -> admin_pb2.EncoderStats:
        return admin_pb2.EncoderStats()


class _Decoder:
    """Says TEXT of any window, as one segment of `seconds`."""

    def __init__(self, source: str, seconds: float) -> None:
        checkpoint = open_checkpoint(source, weights=False)
        assert isinstance(checkpoint.spec, WhisperSpec)
        first = checkpoint.spec.timestamps.first
        text = checkpoint.tokenizer.encode(TEXT, add_special_tokens=False).ids
        self._tokens = [first, *text, first + round(seconds / checkpoint.spec.seconds_per_position)]

    async def decode(
        self, request: decoder_pb2.DecodeRequest
    ) -> AsyncIterator[decoder_pb2.DecodeResponse]:
        # Allowed tokens ask for the language.
        tokens = request.params.allowed_tokens[:1] or self._tokens
        finish = decoder_pb2.Finish(stopped=True, sum_logprob=_LOGPROB * len(tokens))
        ends = [*range(1, len(tokens), _TOKENS_PER_MESSAGE), len(tokens)]
        for start, end in itertools.pairwise([0, *ends]):
            await asyncio.sleep(_MESSAGE_SECONDS)
            yield decoder_pb2.DecodeResponse(
                tokens=tokens[start:end],
                logprobs=[_LOGPROB] * (end - start),
                finish=finish if end == len(tokens) else None,
            )

    async def align(self, request: decoder_pb2.AlignRequest) -> decoder_pb2.Alignment:
        count = len(request.tokens)
        frames = [request.frames * token // count for token in range(count + 1)]
        return decoder_pb2.Alignment(frames=frames, probabilities=[1.0] * count)

    async def get_stats(self, _: object) -> admin_pb2.DecoderStats:
        return admin_pb2.DecoderStats()


@contextlib.asynccontextmanager
async def instant_replica(source: str, seconds: float) -> AsyncIterator[list[str]]:
    """Yields the addresses of its cache daemon, encoder and decoder."""
    cores = {cache_pb2: _Cache(), encoder_pb2: _Encoder(), decoder_pb2: _Decoder(source, seconds)}
    addresses = []
    async with contextlib.AsyncExitStack() as stack:
        for proto, core in cores.items():
            broken, own = asyncio.Future[str](), contextlib.AsyncExitStack()
            service = await serve(core, proto, broken, "127.0.0.1", _TOKEN, own)
            stack.push_async_callback(service.stop)
            addresses.append(service.address)
        yield addresses


@contextlib.asynccontextmanager
async def gateway_process(
    checkout: Path, source: str, replica: list[str]
) -> AsyncIterator[tuple[int, str, str]]:
    """Yields the pid and the gRPC and HTTP addresses of a ready gateway with default settings."""
    environment = {name: text for name, text in os.environ.items() if "SLOTSTREAM_" not in name}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, [checkout, checkout / "protos"]))
    script, pipe = Path(__file__).with_name("lone_gateway.py"), asyncio.subprocess.PIPE
    command = sys.executable, "-P", str(script), source, _TOKEN, *replica
    process = await asyncio.create_subprocess_exec(
        *command, env=environment, stdin=pipe, stdout=pipe
    )
    assert process.stdout is not None
    try:
        if not (addresses := (await process.stdout.readline()).decode().split()):
            raise RuntimeError(f"the gateway of {checkout} did not start")
        yield process.pid, addresses[0], addresses[1]
    finally:
        await process.communicate(b"")
