"""Lists and evicts slots and requests, and loads models. What does not answer is named."""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

import grpc

from slotstream.errors import SlotstreamError, invalid
from slotstream.gateway.admin.metrics import Metrics
from slotstream.gateway.cluster.directory import Order
from slotstream.gateway.cluster.peers import Peer, Peers
from slotstream.gateway.models import ModelRegistry, ServedModel
from slotstream.gateway.replicas.client import ReplicaClient, answer
from slotstream.gateway.replicas.lease import evicted
from slotstream.gateway.replicas.router import Router
from slotstream.gateway.requests.admission import Admission, stop_all
from slotstream_protos.internal.cache_pb2 import EvictRequest
from slotstream_protos.v1 import admin_pb2
from slotstream_protos.v1.admin_pb2 import EvictSlotsRequest, EvictSlotsResponse, ListSlotsResponse
from slotstream_protos.v1.models_pb2 import Model

_Slots = TypeVar("_Slots", ListSlotsResponse, EvictSlotsResponse)
# A decoder that hangs must not hold up an eviction.
_COUNT_SECONDS = 0.5


class OwnRequests:
    """Answers Admin's calls for this gateway's own requests."""

    def __init__(self, name: str, admission: Admission, router: Router, metrics: Metrics) -> None:
        self._name = name
        self._runs = admission.runs
        self._arrivals = admission.arrivals
        self._router = router
        self._metrics = metrics

    def list_requests(self) -> admin_pb2.ListRequestsResponse:
        listed = admin_pb2.ListRequestsResponse()
        for request in (run.request for run in self._runs.values()):
            listed.requests.add(
                request_id=request.id,
                model=request.model.name,
                kind=request.kind,
                state=request.state,
                age_seconds=request.age,
                gateway=self._name,
                tokens=request.tokens,
                audio_seconds=request.audio_seconds,
            )
        for arrival in self._arrivals:
            listed.requests.add(
                request_id=arrival.id,
                kind=arrival.kind,
                state="uploading",
                age_seconds=arrival.age,
                gateway=self._name,
            )
        return listed

    async def evict(self, query: EvictSlotsRequest) -> EvictSlotsResponse:
        arrivals = [a for a in self._arrivals if _selects(query, a.id, "", a.age)]
        if not query.dry_run:
            await stop_all(arrivals, evicted())
        ended = EvictSlotsResponse(request_ids=[arrival.id for arrival in arrivals])
        return _joined([ended, await self._evict_runs(query)])

    async def _evict_runs(self, query: EvictSlotsRequest) -> EvictSlotsResponse:
        runs = [
            run
            for run in self._runs.values()
            if _selects(query, run.request.id, run.request.model.name, run.request.age)
        ]
        if not runs:
            return EvictSlotsResponse()
        if not query.dry_run:
            for run in runs:
                run.set_error(evicted())
        order = EvictRequest(request_ids=[run.request.id for run in runs], dry_run=query.dry_run)
        try:
            # The daemons go first, while they can still report what the requests hold.
            freed = await _evict_from(self._router.connected(query.model), order)
        finally:
            if not query.dry_run:
                await stop_all(runs, evicted())
        return _joined([freed, EvictSlotsResponse(request_ids=order.request_ids)])

    def stats(self) -> admin_pb2.Stats:
        return admin_pb2.Stats(gateways=[self._metrics.stats(self._name)])


class Admin:
    """Answers for the whole cluster."""

    def __init__(
        self,
        own: OwnRequests,
        peers: Peers,
        router: Router,
        registry: ModelRegistry,
        describe: Callable[[ServedModel], Model],
    ) -> None:
        self._own = own
        self._peers = peers
        self._router = router
        self._registry = registry
        self._describe = describe

    async def load_model(self, query: admin_pb2.LoadModelRequest) -> Model:
        model = self._registry.listed(query.model)
        order = model.order = Order(model.order.generation + 1, served=True)
        while model.status.order < order or model.state == "loading" or self._unprobed(model):
            await self._router.changed()
        model.check_load(order)
        return self._unless_overruled(model, order)

    async def unload_model(self, query: admin_pb2.UnloadModelRequest) -> Model:
        model = self._registry.listed(query.model)
        order = model.order = Order(model.order.generation + 1, served=False)
        while model.state == "unloading":
            await self._router.changed()
        return self._unless_overruled(model, order)

    async def list_slots(self, query: admin_pb2.ListSlotsRequest) -> ListSlotsResponse:
        replicas = self._router.connected(self._model_name(query.model))
        listed = ListSlotsResponse()
        asked = admin_pb2.ListSlotsRequest(include_cached=query.include_cached)
        calls = (_ask(r, r.list_slots(asked), ListSlotsResponse) for r in replicas)
        for part in await asyncio.gather(*calls):
            listed.MergeFrom(part)
        return listed

    async def list_requests(
        self, query: admin_pb2.ListRequestsRequest
    ) -> admin_pb2.ListRequestsResponse:
        model = self._model_name(query.model)
        parts, silent = await self._peers.ask(Peer.list_requests)
        parts.append(self._own.list_requests())
        requests = [r for part in parts for r in part.requests if model in ("", r.model)]
        requests.sort(key=lambda request: request.age_seconds, reverse=True)
        return admin_pb2.ListRequestsResponse(requests=requests, unreachable=silent)

    async def evict(self, query: EvictSlotsRequest) -> EvictSlotsResponse:
        query = self._checked(query)
        parts = []
        if not query.idle:
            own, (others, silent) = await asyncio.gather(
                self._own.evict(query), self._peers.ask(lambda peer: peer.evict(query))
            )
            parts = [own, *others, EvictSlotsResponse(unreachable=silent)]
        known = _joined(parts)
        replicas = self._router.connected(query.model)
        answering = [replica for replica in replicas if replica.name not in known.unreachable]
        parts += await asyncio.gather(*(_evict_rest(r, query, known) for r in answering))
        response = _joined(parts)
        response.dry_run = query.dry_run
        return response

    async def stats(self, query: admin_pb2.GetStatsRequest | None = None) -> admin_pb2.Stats:
        replicas, (parts, silent) = await asyncio.gather(
            asyncio.gather(*(replica.read_stats() for replica in self._router.connected())),
            self._peers.ask(Peer.stats),
        )
        gateways = [gateway for part in [self._own.stats(), *parts] for gateway in part.gateways]
        return admin_pb2.Stats(
            replicas=sorted([*replicas, *self._router.unready_stats()], key=lambda r: r.replica),
            gateways=sorted(gateways, key=lambda gateway: gateway.gateway),
            unreachable=[*silent, *(stats.replica for stats in replicas if not stats.ready)],
        )

    def _unprobed(self, model: ServedModel) -> bool:
        return model.state == "loaded" and not self._router.usable(model.name)

    def _unless_overruled(self, model: ServedModel, order: Order) -> Model:
        if model.order.served != order.served:
            message = f"another call has changed {model.name}, which is now {model.state}"
            raise SlotstreamError(grpc.StatusCode.ABORTED, message)
        return self._describe(model)

    def _model_name(self, name: str) -> str:
        return self._registry.listed(name).name if name else ""

    def _checked(self, query: EvictSlotsRequest) -> EvictSlotsRequest:
        by_age = query.HasField("older_than_seconds")
        if not (query.request_id or query.model or by_age or query.idle or query.all):
            raise invalid("say what to evict: a request id, a model, an age, idle or all")
        if not query.older_than_seconds >= 0:
            raise invalid(f"the age must be 0 or more, not {query.older_than_seconds:g}")
        if query.idle and query.request_id:
            raise invalid("idle slots belong to no request: set either idle or a request id")
        checked = copy.deepcopy(query)
        checked.model = self._model_name(query.model)
        return checked


def _selects(query: EvictSlotsRequest, request_id: str, model: str, age: float) -> bool:
    named = query.request_id in ("", request_id) and query.model in ("", model)
    return named and age >= query.older_than_seconds


async def _ask(replica: ReplicaClient, call: Awaitable[_Slots], kind: type[_Slots]) -> _Slots:
    """Returns the daemon's slots with their token counts, or the replica's name as unreachable."""
    counting = answer(replica.count_tokens(), _COUNT_SECONDS)
    response, counts = await asyncio.gather(answer(call), counting)
    response = response or kind(unreachable=[replica.name])
    for slot in response.slots:
        slot.replica = replica.name
        if slot.kind == "self" and counts is not None:
            slot.tokens = counts.tokens.get(slot.index, 0)
    return response


async def _evict_rest(
    replica: ReplicaClient, query: EvictSlotsRequest, known: EvictSlotsResponse
) -> EvictSlotsResponse:
    """Evicts what no gateway answered for: cached slots, and the leases of a silent gateway."""
    order = EvictRequest(dry_run=query.dry_run)
    if not query.request_id:
        order.cached_older_than_seconds = query.older_than_seconds
    elif not query.older_than_seconds:
        order.request_ids.append(query.request_id)  # It may have ended, and left slots cached.
    if not query.idle:
        listed = await answer(replica.list_slots(admin_pb2.ListSlotsRequest()))
        if listed is None:
            return EvictSlotsResponse(unreachable=[replica.name])
        holders = {
            slot.request_id
            for slot in listed.slots
            if slot.state != "quarantined"
            and _selects(query, slot.request_id, replica.record.model, slot.age_seconds)
        }
        order.request_ids.extend(holders.difference(known.request_ids))
    return await _evict_from([replica], order)


async def _evict_from(replicas: list[ReplicaClient], order: EvictRequest) -> EvictSlotsResponse:
    calls = (_ask(replica, replica.evict(order), EvictSlotsResponse) for replica in replicas)
    return _joined(await asyncio.gather(*calls))


def _joined(parts: Iterable[EvictSlotsResponse]) -> EvictSlotsResponse:
    """Counts a slot once, although in a dry run several parts may report it."""
    whole = EvictSlotsResponse()
    for part in parts:
        whole.MergeFrom(part)
    slots = {(slot.replica, slot.kind, slot.index): slot for slot in whole.slots}.values()
    return EvictSlotsResponse(
        request_ids=sorted(set(whole.request_ids)),
        slots=slots,
        freed_bytes=sum(slot.bytes for slot in slots),
        unreachable=sorted(set(whole.unreachable)),
    )
