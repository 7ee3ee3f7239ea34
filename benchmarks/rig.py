"""An encoder and a decoder in one process, with no services around them."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from cache_daemon.kv_cache import KVCache, KVCacheLayout
from decoder_svc.engine import DecodeEngine, EngineOutput
from decoder_svc.jobs import DecodeJob, Job, Probe, SamplingParams
from decoder_svc.models import load_decoder
from decoder_svc.runner import ModelRunner, start_runner
from encoder_svc.layers import EncoderInput
from encoder_svc.models import load_encoder
from encoder_svc.runner import EncoderRunner
from model_runtime.checkpoint import open_checkpoint
from model_runtime.config import ReplicaConfig
from model_runtime.devices import choose_runtime
from model_runtime.priority import Priority

_generations = itertools.count(1)


@dataclass
class LeasedSlots:
    generation: int
    cross_slot: int
    cross_length: int
    self_slots: tuple[int, ...]
    priority: Priority = Priority.NORMAL
    revoked: bool = False


class Rig:
    def __init__(self, source: object, *, slots: int = 4, self_slots: int = 24, **config: Any):
        """`config` has fields of ReplicaConfig; by default, the exact path on a CPU."""
        exact: dict[str, Any] = {"device": "cpu", "precision": "float32", "compile": False}
        self.config = ReplicaConfig("rig", str(source), **exact | config)
        self.checkpoint = open_checkpoint(str(source))
        self.spec = self.checkpoint.spec
        self.runtime = choose_runtime(self.config)
        layout = KVCacheLayout.of(self.spec, self.runtime, slots, self_slots)
        self.kv_cache = KVCache.allocate(layout, self.runtime.device)
        self.cross_lengths = [self.spec.max_source_positions] * slots
        self.encoder = load_encoder(self.config, self.checkpoint, self.runtime, self.kv_cache)
        self.encoder_runner = EncoderRunner(self.encoder, self.kv_cache, self.runtime)
        self.model = load_decoder(self.checkpoint, self.runtime)
        self.use(start_runner(self.model, self.kv_cache, self.runtime, self.config.compile))
        self.runner.wait_for_compiler()

    def use(self, runner: ModelRunner) -> None:
        self.reports: list[EngineOutput] = []
        self.runner = runner
        self.engine = DecodeEngine(runner, self.reports.extend)

    def encode(self, media: bytes, slot: int, full: bool = False) -> None:
        self.encode_batch([EncoderInput(media, full)], [slot])

    def encode_batch(self, windows: Sequence[EncoderInput], slots: Sequence[int]) -> None:
        self.encoder_runner.launch(windows, slots)
        for slot, window in zip(slots, windows, strict=True):
            self.cross_lengths[slot] = self.encoder.measure(window).length

    def lease(self, cross_slot: int, self_slots: Iterable[int]) -> LeasedSlots:
        length = self.cross_lengths[cross_slot]
        return LeasedSlots(next(_generations), cross_slot, length, tuple(self_slots))

    def job(
        self,
        lease: LeasedSlots,
        prompt: Iterable[int],
        first_sequence: int = 0,
        probe: Probe | None = None,
        **options: Any,
    ) -> DecodeJob:
        return DecodeJob(
            self.spec, lease, list(prompt), SamplingParams(**options), first_sequence, probe
        )

    def run(self, *jobs: Job, gap: int = 0) -> list[list[int]]:
        """Lets the jobs join `gap` steps apart, and returns the tokens reported for each."""
        for job in jobs:
            self.engine.scheduler.add(job)
            for _ in range(gap):
                self.engine.step()
        while not self.engine.scheduler.idle:
            self.engine.step()
        return [[t for r in self.reports if r.job is job for t in r.tokens] for job in jobs]
