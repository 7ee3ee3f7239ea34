"""Runs the replicas of the models that are wanted, and publishes their addresses."""

import asyncio
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import NoReturn

from model_runtime.tasks import wait_at_most
from slotstream.gateway.cluster.directory import GatewayRecord, ReplicaRecord
from slotstream.launcher.executors import Executor
from slotstream.launcher.lifecycle import ModelLifecycle
from slotstream.launcher.plan import MemoryBudgets, Place, PlannedReplica
from slotstream.launcher.replica import ReplicaContext, SupervisedReplica
from slotstream.launcher.watch import first_of, wait_started
from slotstream.launcher.workers import ROLES

logger = logging.getLogger(__name__)

# Publishes the replicas, and returns what the gateways report, if that is known.
Exchange = Callable[[Sequence[ReplicaRecord]], Awaitable[Sequence[GatewayRecord] | None]]

_PUBLISH_SECONDS = 1.0  # Also how soon an emptied Redis knows the replicas again.
_PROGRESS_SECONDS = 10
# Between withdrawing replicas and ending them, so that no gateway takes that for a failure.
_WITHDRAWAL_SECONDS = 1.0


class Supervisor:
    def __init__(self, executor: Executor, token: str, hang_seconds: float) -> None:
        self.token = token
        self._budgets = MemoryBudgets()
        self._changed = asyncio.Event()
        context = ReplicaContext(executor, token, hang_seconds, self._changed, self._budget)
        by_model = itertools.groupby(executor.plan.replicas, lambda each: each.config.name)
        self.models = [SupervisedModel(list(planned), context) for _, planned in by_model]

    @property
    def replicas(self) -> list[SupervisedReplica]:
        return [replica for model in self.models for replica in model.replicas]

    @property
    def serving(self) -> bool:
        """Whether every loaded model has a ready replica."""
        loaded = (model for model in self.models if model.lifecycle.status().state == "loaded")
        return all(any(replica.ready for replica in model.replicas) for model in loaded)

    async def run(self) -> None:
        """Runs until it is cancelled, and then ends every worker."""
        await first_of(*(model.run() for model in self.models))

    async def keep_published(self, exchange: Exchange) -> NoReturn:
        while True:
            self._changed.clear()
            reports = await exchange([record for each in self.models for record in each.records()])
            for model in self.models:
                model.follow(reports or ())
            await wait_at_most(_PUBLISH_SECONDS, self._changed.wait())

    async def wait_warm(self) -> None:
        """Returns once each model of the start is served, by every replica that has room."""
        started = wait_started(lambda: self._replicas(on_demand=False), lambda: self.serving)
        await first_of(started, self._report_progress())

    def _replicas(self, *, on_demand: bool) -> list[SupervisedReplica]:
        models = (m for m in self.models if m.lifecycle.running)
        return [r for m in models if m.lifecycle.on_demand == on_demand for r in m.replicas]

    def _budget(self, replica: SupervisedReplica, place: Place, free: int) -> int:
        """A model that comes later shares what is left, with those that load at the same time."""
        if replica not in (later := self._replicas(on_demand=True)):
            return self._budgets.of(place, free)
        return free // sum(r.place.device == place.device for r in later if r.place and not r.ready)

    async def _report_progress(self) -> None:
        for seconds in itertools.count(0, _PROGRESS_SECONDS):
            for replica in self._replicas(on_demand=False):
                if not replica.ready and not replica.waiting:
                    roles = ", ".join(role.role for role in ROLES if role not in replica.addresses)
                    logger.info("Warming up %s: %s (%d s)", replica.name, roles, seconds)
            await asyncio.sleep(_PROGRESS_SECONDS)


class SupervisedModel:
    """Starts and stops one model's replicas, as its lifecycle decides."""

    def __init__(self, planned: Sequence[PlannedReplica], context: ReplicaContext) -> None:
        self.name = planned[0].config.name
        self.replicas = [SupervisedReplica(each, context) for each in planned]
        idle_unload = context.executor.plan.idle_unload
        self.lifecycle = ModelLifecycle(preload=planned[0].preload, idle_unload=idle_unload)
        self._node_timeout = context.executor.plan.node_timeout
        self._published = context.changed
        self._decided = asyncio.Event()
        self._withdrawn = False

    def records(self) -> list[ReplicaRecord]:
        status = self.lifecycle.status()
        records = (replica.record() for replica in self.replicas)
        return [replace(r, status=status, ready=r.ready and not self._withdrawn) for r in records]

    def follow(self, reports: Sequence[GatewayRecord]) -> None:
        before = self.lifecycle.status()
        if demands := [report.models[self.name] for report in reports if report.models]:
            self.lifecycle.decide(demands, time.monotonic())
            self._decided.set()
        if self.lifecycle.status() != before:
            self._published.set()

    async def run(self) -> NoReturn:
        while True:
            await self._until(wanted=True)
            self.lifecycle.running, self._withdrawn = True, False
            if self.lifecycle.on_demand:
                logger.info("Loading %s", self.name)
            restarts = await first_of(self._while_wanted(), *(r.run() for r in self.replicas))
            for replica, count in zip(self.replicas, restarts, strict=True):
                replica.restarts, replica.failure, replica.waiting = count, None, False
            self.lifecycle.running = False
            self._published.set()
            logger.info("%s is unloaded", self.name)

    async def _while_wanted(self) -> list[int]:
        """Returns the replicas' restarts, among which the stop that follows does not count."""
        await first_of(self._until(wanted=False), self._watch_load())
        self.lifecycle.note_stopping()
        self._withdrawn = True
        self._published.set()
        await asyncio.sleep(_WITHDRAWAL_SECONDS)
        return [replica.restarts for replica in self.replicas]

    async def _watch_load(self) -> None:
        """Returns only if a load on demand fails. One at the start ends the server instead."""
        deadline = time.monotonic() + self._node_timeout
        while not any(replica.ready for replica in self.replicas):
            failure = next((replica.failure for replica in self.replicas if replica.failure), None)
            if time.monotonic() > deadline and all(replica.waiting for replica in self.replicas):
                failure = f"no node had room for it in {self._node_timeout:g} s (node_timeout)"
            if failure and self.lifecycle.on_demand:
                logger.error("%s could not be loaded: %s", self.name, failure)
                self.lifecycle.note_failure(failure)
                return
            await asyncio.sleep(0.05)
        self.lifecycle.note_warm(time.monotonic())
        self._published.set()
        await asyncio.Future()

    async def _until(self, *, wanted: bool) -> None:
        while self.lifecycle.wanted != wanted:
            self._decided.clear()
            await self._decided.wait()
