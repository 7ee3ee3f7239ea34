"""Decides whether a model's replicas should run. Plain data: no tasks and no clock.

An order to load or unload is a generation, and whether the model is served. Any gateway may raise
the generation, and the highest wins. Each gateway repeats the highest that it knows. That shows
that it has stopped admitting an unloaded model, and tells a restarted supervisor what was wanted.
"""

from collections.abc import Sequence

from slotstream.gateway.cluster.directory import ModelDemand, ModelState, ModelStatus, Order


class ModelLifecycle:
    def __init__(self, *, preload: bool, idle_unload: float | None) -> None:
        self.wanted = self.running = preload
        self.on_demand = not preload  # False during the load at the server's start
        self._order = Order(0, preload or idle_unload is not None)
        self._served_before = self._order.served  # the latest order
        self._idle_unload = idle_unload
        self._warm_at: float | None = None
        self._failure = ""

    def status(self) -> ModelStatus:
        state: ModelState
        if not self._order.served:
            state = "unloading" if self.running else "unloaded"
        elif not self.wanted:
            state = "idle"
        else:
            state = "loading" if self.on_demand and self._warm_at is None else "loaded"
        return ModelStatus(self._order, state, self._failure)

    def decide(self, demands: Sequence[ModelDemand], now: float) -> None:
        """Sets `wanted`, from what every gateway has reported."""
        ordered = (latest := max(demand.order for demand in demands)) > self._order
        if ordered:
            self._served_before, self._order, self._failure = self._order.served, latest, ""
        informed = [demand for demand in demands if demand.order == self._order]
        # Requests that have yet to hear of a failed load do not ask for another.
        if any(demand.requests for demand in (demands if self.wanted else informed)):
            self.wanted = True
        elif not self._order.served:
            self.wanted &= len(informed) < len(demands)
        elif ordered:
            self.wanted, self._warm_at = True, self._warm_at and now
        elif self._idle_unload is not None and self._warm_at is not None:
            unused = min(now - self._warm_at, *(demand.idle_seconds for demand in demands))
            self.wanted &= unused < self._idle_unload

    def adopt(self) -> None:
        """Keeps the replicas that an earlier supervisor left, until the gateways say otherwise."""
        self.wanted = self.running = True

    def note_warm(self, now: float) -> None:
        self._warm_at, self._failure, self._served_before = now, "", True

    def note_failure(self, cause: str) -> None:
        """Leaves the model as it was before the load, so that another may be tried."""
        served = self._order.served and self._served_before
        self._order, self._failure = Order(self._order.generation + 1, served), cause
        self.wanted = False

    def note_stopping(self) -> None:
        self._warm_at, self.on_demand = None, True
