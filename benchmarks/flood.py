"""More calls than a client's threads could make, all on one event loop."""

import asyncio
import contextlib
import random
import time
from collections import Counter
from typing import Any

import grpc
import httpx

from slotstream_protos.v1.speech_pb2 import (
    LiveMode,
    StreamingConfig,
    StreamingTranscribeRequest,
    TranscribeOptions,
    TranscribeRequest,
)
from slotstream_protos.v1.speech_pb2_grpc import SpeechStub

_MIX = {"file": 55, "cancelled": 15, "not audio": 10, "live": 5, "HTTP": 10, "HTTP, not audio": 5}
_WAV_HEADER_BYTES = 44
_ENGLISH = TranscribeOptions(language="en")


async def offer(address: str, files: list[bytes], per_second: float, seconds: float) -> list[float]:
    """Sends at a steady rate, then cancels what is left. Returns how long each refusal took."""
    refusals: list[float] = []

    async def send(stub: Any, audio: bytes) -> None:
        began = time.monotonic()
        try:
            await stub.Transcribe(TranscribeRequest(audio=audio, options=_ENGLISH))
        except grpc.aio.AioRpcError as error:
            if error.code() is not grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise
            refusals.append(time.monotonic() - began)

    async with grpc.aio.insecure_channel(address) as channel, asyncio.TaskGroup() as group:
        stub, began, calls = SpeechStub(channel), time.monotonic(), []
        for number in range(round(per_second * seconds)):
            await asyncio.sleep(began + number / per_second - time.monotonic())
            calls.append(group.create_task(send(stub, files[number % len(files)])))
        await asyncio.sleep(3)
        for call in calls:
            call.cancel()
    return refusals


async def mixed_requests(address: str, http_address: str, wav: bytes, count: int) -> Counter[str]:
    """Sends every kind, 16 at a time. Any end but the one that a kind should have is raised."""
    kinds = iter(random.Random(0).choices(list(_MIX), list(_MIX.values()), k=count))
    sent: Counter[str] = Counter()

    async def send(stub: Any, http: httpx.AsyncClient, kind: str) -> None:
        audio = b"This is not audio." if "not audio" in kind else wav
        request = TranscribeRequest(audio=audio, options=_ENGLISH)
        if kind.startswith("HTTP"):
            response = await http.post("/v1/audio/transcriptions", files={"file": audio})
            if response.status_code != (200 if kind == "HTTP" else 400):
                raise RuntimeError(f"{kind}: {response.text}")
        elif kind == "cancelled":
            await (call := stub.TranscribeStream(request)).read()
            call.cancel()
        elif kind == "live":
            config = StreamingConfig(options=_ENGLISH, live=LiveMode())
            messages = [StreamingTranscribeRequest(config=config)]
            messages.append(StreamingTranscribeRequest(chunk=wav[_WAV_HEADER_BYTES:]))
            async for _ in stub.StreamingTranscribe(iter(messages)):
                pass
        else:
            with contextlib.suppress(*[grpc.aio.AioRpcError] * (kind == "not audio")):
                await stub.Transcribe(request)

    async def stream(stub: Any, http: httpx.AsyncClient) -> None:
        for kind in kinds:
            await send(stub, http, kind)
            sent[kind] += 1

    async with (
        grpc.aio.insecure_channel(address) as channel,
        httpx.AsyncClient(base_url=f"http://{http_address}", timeout=60, trust_env=False) as http,
    ):
        await asyncio.gather(*(stream(SpeechStub(channel), http) for _ in range(16)))
    return sent
