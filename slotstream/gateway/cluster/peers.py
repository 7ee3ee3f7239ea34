"""The other gateways. Each answers Admin's calls for its own requests on an internal port."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import TypeVar

from slotstream.gateway.cluster.directory import GatewayRecord
from slotstream.gateway.cluster.folder import FolderDirectory
from slotstream.gateway.replicas.client import ANSWER_SECONDS, answer
from slotstream_protos.transport import connect
from slotstream_protos.v1 import admin_pb2, admin_pb2_grpc

_Answer = TypeVar("_Answer")


class Peer:
    def __init__(self, record: GatewayRecord, token: str) -> None:
        self.record = record
        self.link = connect(admin_pb2_grpc.AdminStub, record.peer_address, token)

    async def list_requests(self) -> admin_pb2.ListRequestsResponse | None:
        query = admin_pb2.ListRequestsRequest()
        return await answer(self.link.call("ListRequests", query))

    async def evict(
        self, query: admin_pb2.EvictSlotsRequest
    ) -> admin_pb2.EvictSlotsResponse | None:
        # The peer may itself be waiting for a replica.
        return await answer(self.link.call("EvictSlots", query), 2 * ANSWER_SECONDS)

    async def stats(self) -> admin_pb2.Stats | None:
        query = admin_pb2.GetStatsRequest()
        return await answer(self.link.call("GetStats", query))


class Peers:
    def __init__(self, token: str, folder: FolderDirectory | None = None) -> None:
        self._folder = folder
        self._token = token
        self._peers: dict[str, Peer] = {}  # by address

    async def update(self, records: Sequence[GatewayRecord]) -> None:
        before, self._peers = self._peers, {}
        for record in records:
            peer = before.pop(record.peer_address, None) or Peer(record, self._token)
            peer.record = record
            self._peers[record.peer_address] = peer
        for peer in before.values():
            await peer.link.aclose()

    def load(self) -> Counter[str]:
        """Their windows, by replica."""
        return sum((Counter(peer.record.load) for peer in self._peers.values()), Counter())

    async def ask(
        self, call: Callable[[Peer], Awaitable[_Answer | None]]
    ) -> tuple[list[_Answer], list[str]]:
        """The answers, and the names of the gateways that gave none."""
        peers = list(self._peers.values())
        answers = await asyncio.gather(*map(call, peers))
        silent = [p.record.gateway for p, got in zip(peers, answers, strict=True) if got is None]
        return [got for got in answers if got is not None], silent

    @contextlib.asynccontextmanager
    async def claim(self, request_id: str) -> AsyncIterator[bool]:
        """Holds a request's id while it runs. Gives False if another gateway runs that id."""
        if self._folder is None:
            yield not await self._is_running(request_id)
        else:
            with self._folder.claim(request_id) as claimed:
                yield claimed

    async def _is_running(self, request_id: str) -> bool:
        """Asks only a gateway that had this id a moment ago, so an ordinary request never waits."""
        holders = (p for p in self._peers.values() if request_id in p.record.request_ids)
        holder = next(holders, None)
        listed = await holder.list_requests() if holder else None
        return listed is not None and any(r.request_id == request_id for r in listed.requests)
