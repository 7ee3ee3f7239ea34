"""What a gateway counts, for Prometheus and for GetStats."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import attrgetter

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from slotstream_protos.v1.admin_pb2 import GatewayStats, ReplicaStats

_SECONDS = (0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 300, 1800)
_SLOT_STATES = ("free", "leased", "cached", "quarantined")

# Name: (field of ReplicaStats, help). A name that ends in _total is a counter.
_REPLICA_METRICS = {
    "replica_ready": ("ready", "1 while the replica takes work."),
    "restarts_total": ("restarts", "Actors that were replaced."),
    "queued_windows": ("cache.queued_windows", "Windows that wait for slots."),
    "leases_total": ("cache.leases", "Leases granted."),
    "reuse_hits_total": ("cache.reuse_hits", "Leases that found their media cached."),
    "evictions_total": ("cache.evictions", "Evictions by an administrator."),
    "stale_writes_total": ("cache.stale_writes", "Writes dropped because their lease was stale."),
    "encoder_windows_total": ("encoder.windows", "Windows encoded."),
    "encoder_batches_total": ("encoder.batches", "Encoder passes."),
    "encoder_busy_seconds_total": ("encoder.busy_seconds", "Time that the encoder worked."),
    "decoder_steps_total": ("decoder.steps", "Decoder steps."),
    "decoder_rows_total": ("decoder.rows", "Rows in all steps; over steps, the batch size."),
    "decoder_busy_seconds_total": ("decoder.busy_seconds", "Time that the decoder worked."),
    "recompilations_total": ("decoder.recompilations", "Compilations after warm-up."),
}


class Metrics:
    def __init__(
        self, models: Iterable[str], replica_stats: Callable[[], list[ReplicaStats]]
    ) -> None:
        self._began = time.monotonic()
        self._registry = registry = CollectorRegistry()
        self._replicas = _Replicas(replica_stats)
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"slotstream_{name}", text, labels, registry=registry)

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(f"slotstream_{name}", text, registry=registry)

        def timer(name: str, text: str, *labels: str) -> Histogram:
            name = f"slotstream_{name}_seconds"
            return Histogram(name, text, labels, registry=registry, buckets=_SECONDS)

        self.running = gauge("requests_running", "Requests held.")
        self.arriving = gauge("requests_arriving", "Calls held, whose options are still to come.")
        self.media_bytes = gauge("media_bytes", "What media holds of the budget, media_memory.")
        self.rejected = counter(
            "requests_rejected", "Calls that failed before they started.", "status"
        )
        self.started = counter("requests_started", "Requests admitted.", "model", "kind")
        self.ended = counter("requests_ended", "Requests ended.", "model", "kind", "status")
        self.refused = counter("requests_refused", "Requests turned away by a full queue.")
        self.audio_seconds = counter("audio_seconds", "Audio read.", "model")
        self.tokens = counter("tokens", "Tokens generated.", "model")
        self.fallbacks = counter("fallbacks", "Windows decoded again for quality.", "model")
        self.retries = counter("retries", "Windows run again after a replica failed.", "model")
        self.queue_wait = timer("queue_wait", "A window's wait for slots.", "model")
        self.first_token = timer("time_to_first_token", "From upload to first text.", "model")
        self.duration = timer("request_duration", "From admission to the end.", "model", "kind")
        for model in models:  # Prometheus misses the first increase of a series that is new.
            for per_model in self.audio_seconds, self.tokens, self.fallbacks, self.retries:
                per_model.labels(model)
        for status in "INVALID_ARGUMENT", "NOT_FOUND", "UNAUTHENTICATED", "RESOURCE_EXHAUSTED":
            self.rejected.labels(status)

    def text(self) -> str:
        return generate_latest(self._replicas).decode() + self.own_text()

    def own_text(self) -> str:
        """Returns this gateway's series, without the replicas', which every gateway has."""
        return generate_latest(self._registry).decode()

    def merged_text(self, own_texts: Mapping[str, str]) -> str:
        """Returns the replicas' series, and those of each named gateway."""
        return (generate_latest(self._replicas) + generate_latest(_Gateways(own_texts))).decode()

    def stats(self, gateway: str) -> GatewayStats:
        stats = GatewayStats(
            gateway=gateway,
            uptime_seconds=time.monotonic() - self._began,
            running_requests=_value(self.running),
            arriving_requests=_value(self.arriving),
            media_bytes=_value(self.media_bytes),
            started_requests=round(_total(self.started)),
            refused_requests=round(_total(self.refused)),
            audio_seconds=_total(self.audio_seconds),
            fallbacks=round(_total(self.fallbacks)),
            retries=round(_total(self.retries)),
        )
        for sample in _samples(self.ended):
            stats.ended_requests[sample.labels["status"]] += round(sample.value)
        for sample in _samples(self.rejected):
            if sample.value:
                stats.rejected_requests[sample.labels["status"]] = round(sample.value)
        return stats


def memory_text(memory: Mapping[tuple[str, str], int]) -> str:
    """Returns the series of bytes by process and replica."""
    text = "Each process's memory (PSS). The sum is the server's."
    gauge = Gauge("slotstream_memory_bytes", text, ["process", "replica"], registry=None)
    for labels, size in memory.items():
        gauge.labels(*labels).set(size)
    return generate_latest(gauge).decode()


def _value(gauge: Gauge) -> int:
    return round(sum(sample.value for family in gauge.collect() for sample in family.samples))


def _samples(counter: Counter) -> list[Sample]:
    return [s for family in counter.collect() for s in family.samples if s.name.endswith("_total")]


def _total(counter: Counter) -> float:
    return sum(sample.value for sample in _samples(counter))


class _Gateways(Collector):
    """Labels each gateway's series. Their sum would fall when one restarts, like a false reset."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        self._texts = texts

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for gateway, text in self._texts.items():
            for family in text_string_to_metric_families(text):
                empty = Metric(family.name, family.documentation, family.type)
                merged.setdefault(family.name, empty).samples += (
                    sample._replace(labels={**sample.labels, "gateway": gateway})
                    for sample in family.samples
                )
        return merged.values()


class _Replicas(Collector):
    """Every gateway reports every replica, from the answers to its last probe."""

    def __init__(self, read: Callable[[], list[ReplicaStats]]) -> None:
        self._read = read

    def collect(self) -> Iterator[Metric]:
        replicas = self._read()
        labels = ["model", "replica"]
        for name, (field, text) in _REPLICA_METRICS.items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"slotstream_{name}", text, labels=labels)
            for stats in replicas:
                # A zero from a service that did not answer would look like a counter's reset.
                if stats.ready or "." not in field:
                    family.add_metric([stats.model, stats.replica], attrgetter(field)(stats))
            yield family
        slots = GaugeMetricFamily("slotstream_slots", "Slots.", labels=[*labels, "kind", "state"])
        for stats in (stats for stats in replicas if stats.ready):
            for pool, counts in (
                ("cross", stats.cache.cross_slots),
                ("self", stats.cache.self_slots),
            ):
                for state in _SLOT_STATES:
                    values = [stats.model, stats.replica, pool, state]
                    slots.add_metric(values, getattr(counts, state))
        yield slots
