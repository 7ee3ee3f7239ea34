"""A replica's three services as plain processes, and a bare client of them. No Ray."""

import asyncio
import contextlib
import importlib
import logging
import multiprocessing
import os
import secrets
from collections.abc import AsyncIterator, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, Self

from model_runtime.config import PROCESS_ENVIRONMENT, ReplicaConfig, StartupError
from slotstream_protos.internal import cache_pb2, decoder_pb2, encoder_pb2
from slotstream_protos.internal.cache_pb2_grpc import CacheStub
from slotstream_protos.internal.decoder_pb2_grpc import DecoderStub
from slotstream_protos.internal.encoder_pb2_grpc import EncoderStub
from slotstream_protos.transport import open_channel, token_metadata

_PACKAGES = {"cache": "cache_daemon", "encoder": "encoder_svc", "decoder": "decoder_svc"}


class ReplicaProcesses:
    def __init__(self, config: ReplicaConfig) -> None:
        self.config = config
        self.token = secrets.token_hex(8)
        self.processes: dict[str, BaseProcess] = {}
        self.addresses: dict[str, str] = {}

    def __enter__(self) -> Self:
        try:
            self.start("cache")
            self.start("encoder", "decoder")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for process in reversed(self.processes.values()):
            process.kill()
            process.join()

    def start(self, *roles: str) -> None:
        os.environ.update(PROCESS_ENVIRONMENT)
        context, answers = multiprocessing.get_context("spawn"), {}
        for role in roles:
            answers[role], sender = context.Pipe(duplex=False)
            daemon = [] if role == "cache" else [self.addresses["cache"]]
            arguments = sender, _PACKAGES[role], self.config, "127.0.0.1", self.token, *daemon
            self.processes[role] = context.Process(target=_serve, args=arguments, daemon=True)
            self.processes[role].start()
            sender.close()
        for role, answer in answers.items():
            if isinstance(address := answer.recv(), StartupError):
                raise address
            self.addresses[role] = address


def _serve(answer: Connection, package: str, *arguments: object) -> None:
    async def serve() -> None:
        try:
            service = await importlib.import_module(f"{package}.service").start(*arguments)
        except StartupError as error:
            answer.send(error)
            return
        answer.send(service.address)
        await service.broken
        os._exit(1)

    logging.basicConfig(level=logging.INFO, format="%(message)s")
    asyncio.run(serve())


class ReplicaClient:
    """Create it inside the event loop that uses it."""

    def __init__(self, addresses: dict[str, str], token: str) -> None:
        self._channels = [open_channel(addresses[role]) for role in _PACKAGES]
        self.cache: Any = CacheStub(self._channels[0])
        self.encoder: Any = EncoderStub(self._channels[1])
        self.decoder: Any = DecoderStub(self._channels[2])
        self.metadata = token_metadata(token)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.gather(*(channel.close() for channel in self._channels))

    @contextlib.asynccontextmanager
    async def lease(self, request_id: str, **fields: Any) -> AsyncIterator[cache_pb2.Granted]:
        fields.setdefault("sequences", 1)
        request = cache_pb2.LeaseRequest(request_id=request_id, **fields)
        call = self.cache.Lease(request, metadata=self.metadata)
        try:
            yield await call.read()
        finally:
            call.cancel()

    async def encode(self, granted: cache_pb2.Granted, media: bytes) -> None:
        request = encoder_pb2.EncodeRequest(lease=granted.lease, media=media)
        await self.encoder.Encode(request, metadata=self.metadata)

    def decode(self, granted: cache_pb2.Granted, prompt: Sequence[int], **params: Any) -> Any:
        request = decoder_pb2.DecodeRequest(
            lease=granted.lease, prompt=prompt, params=decoder_pb2.SamplingParams(**params)
        )
        return self.decoder.Decode(request, metadata=self.metadata)

    async def generate(
        self, request_id: str, media: bytes, prompt: Sequence[int], **params: Any
    ) -> list[int]:
        async with self.lease(request_id, sequences=params.get("num_beams", 1)) as granted:
            await self.encode(granted, media)
            return [t async for part in self.decode(granted, prompt, **params) for t in part.tokens]
