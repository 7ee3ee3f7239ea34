"""The gateway itself: what the gRPC and HTTP front ends both call."""

import asyncio
import contextlib
import functools
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable

import grpc
from tokenizers import Tokenizer

from model_runtime.config import SpeechSpec
from slotstream.errors import SlotstreamError, invalid
from slotstream.gateway import vision
from slotstream.gateway.admin.memory import memory_by_process
from slotstream.gateway.admin.metrics import Metrics, memory_text
from slotstream.gateway.admin.service import Admin, OwnRequests
from slotstream.gateway.auth import Caller, Keys
from slotstream.gateway.cluster.directory import Directory, GatewayRecord, ModelDemand
from slotstream.gateway.cluster.folder import FolderDirectory
from slotstream.gateway.cluster.peers import Peers
from slotstream.gateway.families import ADAPTERS
from slotstream.gateway.models import ModelRegistry, ServedModel
from slotstream.gateway.replicas.router import Router
from slotstream.gateway.requests import journal, uploads
from slotstream.gateway.requests.admission import Admission, already_running, read_request_id
from slotstream.gateway.requests.budget import MediaBudgets
from slotstream.gateway.requests.request import Kind, Request
from slotstream.gateway.requests.results import status_of
from slotstream.gateway.requests.run import RequestFailed
from slotstream.gateway.requests.uploads import MAX_OPTIONS_BYTES
from slotstream.gateway.speech import recorder
from slotstream.gateway.speech.adapter import SpeechAdapter
from slotstream.gateway.speech.file import transcribe_file
from slotstream.gateway.speech.listener import LiveInput
from slotstream.gateway.speech.live import transcribe_live
from slotstream.gateway.speech.options import language_code
from slotstream.settings import Settings
from slotstream_protos.v1.admin_pb2 import ReplicaStats
from slotstream_protos.v1.events_pb2 import Event, Started
from slotstream_protos.v1.models_pb2 import ListModelsResponse, Model
from slotstream_protos.v1.speech_pb2 import LiveMode, TranscribeOptions
from slotstream_protos.v1.vision_pb2 import CaptionOptions

_Chunks = AsyncIterator[bytes]
_LiveInputs = AsyncIterator[LiveInput]
_Events = AsyncGenerator[Event, None]
_Options = TranscribeOptions | CaptionOptions
_Pipeline = Callable[..., _Events]  # takes a request, its adapter, and its file if it has one
_SHORT_OPTIONS_BYTES = 256


class Gateway:
    """A request is admitted by `reserve`, and checked when its first event is asked for. That
    event is Started, and comes before the chunks are read. Closing the events cancels the request.
    """

    def __init__(
        self,
        settings: Settings,
        registry: ModelRegistry,
        token: str,
        name: str,
        folder: FolderDirectory | None = None,
    ) -> None:
        self.settings = settings
        self.name = name
        self._registry = registry
        self._keys = Keys(settings)
        self.budgets = MediaBudgets(settings.media_memory)
        self._router = Router(registry, token)
        self._folder = folder  # of the gateways that share its ports
        self._peers = Peers(token, folder)
        self._metrics = Metrics([model.name for model in registry], self._replica_stats)
        self._admission = Admission(settings, self._metrics)
        self._metrics.media_bytes.set_function(lambda: self.budgets.memory.used)
        self.own_requests = OwnRequests(name, self._admission, self._router, self._metrics)
        self.admin = Admin(self.own_requests, self._peers, self._router, registry, self._describe)

    def authenticate(self, key: str | None, admin: bool = False) -> Caller:
        return self._keys.authenticate(key, admin)

    def reserve(self, kind: Kind, caller: Caller) -> contextlib.AbstractAsyncContextManager[None]:
        """Holds a place in the queue, or refuses, while a front end reads a request's options.

        Ask for the request's first event right after it, before anyone else can take the place.
        """
        return self._admission.reserve(kind, caller)

    def open_socket(self) -> contextlib.AbstractContextManager[None]:
        """Counts a connection that may stay open between requests, or refuses it."""
        return self._admission.open_socket()

    def check_open(self) -> None:
        """Refuses once the gateway is draining."""
        self._admission.check_open()

    def transcribe(
        self, caller: Caller, options: TranscribeOptions, chunks: _Chunks, size: int | None = None
    ) -> _Events:
        partly = options.start_seconds or options.HasField("end_seconds")
        if size is None and not (options.split_channels or options.HasField("track") or partly):
            work = functools.partial(_on_upload_or_recording, chunks)
        else:
            work = functools.partial(_on_upload, transcribe_file, chunks, size)
        return self._serve(caller, "transcribe", options, size, work)

    def transcribe_live(
        self, caller: Caller, options: TranscribeOptions, mode: LiveMode, inputs: _LiveInputs
    ) -> _Events:
        inputs = uploads.with_timeout(inputs, self.settings.upload_timeout)
        work = functools.partial(transcribe_live, mode=mode, inputs=inputs)
        return self._serve(caller, "live", options, None, work)

    async def check(self, options: TranscribeOptions) -> None:
        """Raises what a request with these options would be refused with."""
        _check_length(options)
        model = _warm(self._registry.find(options.model, "speech"))
        await asyncio.to_thread(ADAPTERS[model.spec.family], model, options)

    def tokenizer(self, speech_model: str) -> Tokenizer:
        return self._registry.find(speech_model, "speech").tokenizer

    def default_languages(self) -> dict[str, str]:
        """Returns a language's code for each served model that was tuned for one."""
        specs = {m.name: m.spec for m in self._registry.served() if isinstance(m.spec, SpeechSpec)}
        return {
            n: language_code(s.default_language) for n, s in specs.items() if s.default_language
        }

    def stated_seconds(self, request_id: str) -> float | None:
        """Returns the length of a running request's recording, once its header has given it."""
        run = self._admission.runs.get(request_id)
        return run.request.stated_seconds if run else None

    def caption(
        self, caller: Caller, options: CaptionOptions, chunks: _Chunks, size: int | None = None
    ) -> _Events:
        work = functools.partial(_on_upload, vision.caption, chunks, size)
        return self._serve(caller, "caption", options, size, work)

    def list_models(self, include_unloaded: bool = False) -> ListModelsResponse:
        models = self._registry if include_unloaded else self._registry.served()
        return ListModelsResponse(models=map(self._describe, models))

    @property
    def ready(self) -> bool:
        """Whether every served model would take a request now."""
        return all(map(self._takes_requests, self._registry.served())) and not self.draining

    @property
    def draining(self) -> bool:
        return self._admission.draining

    async def changed(self) -> None:
        """Returns at the next news of a replica or a model."""
        await self._router.changed()

    def serves(self, kind: str) -> bool:
        """Whether some model of this kind would take a request now."""
        return any(self._takes_requests(m) for m in self._registry.served() if m.spec.kind == kind)

    def serves_model(self, name: str) -> bool:
        """Whether this model would take a request now."""
        return self._takes_requests(self._registry.find(name))

    def note_failure(self, call: str, caller: Caller, error: Exception) -> SlotstreamError:
        """Returns a failed call's status. Unless it became a request, it is logged and counted."""
        status = status_of(error, call)
        if not isinstance(error, RequestFailed):
            self._metrics.rejected.labels(status.code.name).inc()
            journal.log_rejection(call, caller, status)
        return status

    def note_socket_failure(self, call: str, caller: Caller, error: Exception) -> SlotstreamError:
        """The same for a socket, for which it is no failure to be closed or left idle."""
        ends = grpc.StatusCode.CANCELLED, grpc.StatusCode.DEADLINE_EXCEEDED
        if isinstance(error, SlotstreamError) and error.code in ends:
            return error
        return self.note_failure(call, caller, error)

    async def metrics_text(self) -> str:
        # Gateways that share their ports are children of the launcher, and any other is part of it.
        root = os.getppid() if self._folder else os.getpid()
        memory = memory_text(
            await asyncio.to_thread(memory_by_process, self._replica_stats(), root)
        )
        if self._folder is None:
            return self._metrics.text() + memory
        self._folder.share_metrics(self.name, self._metrics.own_text())
        return self._metrics.merged_text(self._folder.metrics()) + memory

    async def exchange(self, directory: Directory, peer_address: str) -> None:
        """Tells the directory about this gateway, and learns about the rest of the cluster."""
        load, request_ids = self._router.load(), frozenset(self._admission.runs)
        demands = {model.name: self._demand(model) for model in self._registry}
        await directory.announce(GatewayRecord(self.name, peer_address, load, request_ids, demands))
        if self._folder is not None:
            self._folder.share_metrics(self.name, self._metrics.own_text())
        if (replicas := await directory.replicas()) is not None:
            await self._router.update(replicas)
        if (gateways := await directory.gateways()) is not None:
            await self._peers.update([record for record in gateways if record.gateway != self.name])
            self._router.foreign_load = self._peers.load()

    async def drain(self, seconds: float) -> None:
        await self._admission.drain(seconds)

    async def close(self) -> None:
        await self._router.update([])
        await self._peers.update([])

    async def _serve(
        self, caller: Caller, kind: Kind, options: _Options, size: int | None, pipeline: _Pipeline
    ) -> _Events:
        _check_length(options)
        uploads.check_size(size or 0, self.settings)
        reads = "vision" if kind == "caption" else "speech"
        model = _warm(self._registry.find(options.model, reads))
        request_id = read_request_id(options.request_id)
        shared = self.settings, options.priority, self.budgets, self._router, self._metrics
        request = Request(request_id, kind, model, caller, *shared)

        def check() -> _Events:
            return pipeline(request, ADAPTERS[model.spec.family](model, options))

        # Long options are checked in a thread, once the request holds its place.
        checked = check() if options.ByteSize() <= _SHORT_OPTIONS_BYTES else check
        run = self._admission.start(request, self._events(request, checked))
        async with contextlib.aclosing(run.events()) as events:
            async for event in events:
                yield event

    async def _events(self, request: Request, checked: _Events | Callable[[], _Events]) -> _Events:
        work = await asyncio.to_thread(checked) if callable(checked) else checked
        async with contextlib.aclosing(work), self._peers.claim(request.id) as claimed:
            if not claimed:
                raise already_running(request.id)
            yield Event(started=Started(request_id=request.id, model=request.model.name))
            async for event in work:
                yield event

    def _takes_requests(self, model: ServedModel) -> bool:
        return (model.dormant or bool(self._router.usable(model.name))) and not self.draining

    def _describe(self, model: ServedModel) -> Model:
        return self._registry.describe(model, self.settings, len(self._router.usable(model.name)))

    def _demand(self, model: ServedModel) -> ModelDemand:
        requests = sum(run.request.model is model for run in self._admission.runs.values())
        return ModelDemand(model.order, requests, time.monotonic() - model.used_at)

    def _replica_stats(self) -> list[ReplicaStats]:
        return [r.stats for r in self._router.connected()] + self._router.unready_stats()


def _warm(model: ServedModel) -> ServedModel:
    if model.max_sequences is None and not model.dormant:
        message = f"{model.name} is warming up; try again shortly"
        raise SlotstreamError(grpc.StatusCode.UNAVAILABLE, message)
    return model


def _check_length(options: _Options) -> None:
    if options.ByteSize() > MAX_OPTIONS_BYTES:
        raise invalid(f"the options are longer than the limit of {MAX_OPTIONS_BYTES:,} bytes")


async def _on_upload_or_recording(
    chunks: _Chunks, request: Request, adapter: SpeechAdapter
) -> _Events:
    async with recorder.watch(chunks, request.settings) as (recording, chunks):
        if recording:
            work = transcribe_live(request, adapter, LiveMode(), chunks)
        else:
            work = _on_upload(transcribe_file, chunks, None, request, adapter)
        async with contextlib.aclosing(work):
            async for event in work:
                yield event


async def _on_upload(
    pipeline: _Pipeline, chunks: _Chunks, size: int | None, request: Request, adapter: object
) -> _Events:
    async with uploads.spool(chunks, size, request.settings, request.budgets.memory) as file:
        request.uploaded_at = time.monotonic()
        request.stages["upload"] = request.uploaded_at - request.caller.arrived_at
        async with contextlib.aclosing(pipeline(request, adapter, file)) as events:
            async for event in events:
                yield event
