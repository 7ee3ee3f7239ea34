"""An encoder and a decoder in one process, with no services around them."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from cache_daemon.kv_cache import Layout, Pool
from decoder_svc.engine import Engine, Report
from decoder_svc.jobs import DecodeJob, Job, Options, Probe
from decoder_svc.models import load_decoder
from decoder_svc.runner import Runner, start_runner
from encoder_svc.layers import Window
from encoder_svc.models import load_encoder
from model_runtime.checkpoint import open_checkpoint
from model_runtime.config import ReplicaConfig
from model_runtime.devices import choose_runtime

_generations = itertools.count(1)


@dataclass
class Hold:
    generation: int
    cross_slot: int
    self_slots: tuple[int, ...]
    urgent: bool = False
    revoked: bool = False


class Rig:
    def __init__(self, source: object, *, slots: int = 4, self_slots: int = 24, **config: Any):
        """`config` has fields of ReplicaConfig; by default, the exact path on a CPU."""
        exact: dict[str, Any] = {"device": "cpu", "precision": "float32", "compile": False}
        self.config = ReplicaConfig("rig", str(source), **exact | config)
        self.checkpoint = open_checkpoint(str(source))
        self.spec = self.checkpoint.spec
        self.runtime = choose_runtime(self.config)
        layout = Layout.of(self.spec, self.runtime.cache_dtype, slots, self_slots)
        self.pool = Pool.allocate(layout, self.runtime.device)
        self.encoder = load_encoder(self.config, self.checkpoint, self.runtime, self.pool)
        self.model = load_decoder(self.checkpoint, self.runtime)
        self.use(start_runner(self.model, self.pool, self.runtime, self.config.compile))

    def use(self, runner: Runner) -> None:
        self.reports: list[Report] = []
        self.runner = runner
        self.engine = Engine(runner, self.reports.extend)

    def encode(self, media: bytes, slot: int, full: bool = False) -> None:
        self.encoder.write(self.encoder.encode([Window(media, full)]), [slot])

    def hold(self, cross_slot: int, self_slots: Iterable[int]) -> Hold:
        return Hold(next(_generations), cross_slot, tuple(self_slots))

    def job(
        self,
        hold: Hold,
        prompt: Iterable[int],
        first_sequence: int = 0,
        probe: Probe | None = None,
        **options: Any,
    ) -> DecodeJob:
        return DecodeJob(self.spec, hold, list(prompt), Options(**options), first_sequence, probe)

    def run(self, *jobs: Job, gap: int = 0) -> list[list[int]]:
        """Lets the jobs join `gap` turns apart, and returns the tokens reported for each."""
        for job in jobs:
            self.engine.scheduler.add(job)
            for _ in range(gap):
                self.engine.turn()
        while not self.engine.scheduler.idle:
            self.engine.turn()
        return [[t for r in self.reports if r.job is job for t in r.tokens] for job in jobs]
