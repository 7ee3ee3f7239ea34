"""An encoder and a decoder in the test's own process, with no services around them."""

import itertools
from dataclasses import dataclass

from cache_daemon.pool import Layout, Pool
from decoder_svc.engine import Engine
from decoder_svc.families import load_decoder
from decoder_svc.jobs import DecodeJob
from decoder_svc.options import Options
from decoder_svc.runner import start_runner
from encoder_svc.families import load_encoder
from encoder_svc.interface import Window
from model_runtime.checkpoint import open_checkpoint
from model_runtime.devices import choose_runtime
from model_runtime.replica import ReplicaConfig

_generations = itertools.count(1)


@dataclass
class Hold:
    generation: int
    cross_slot: int
    self_slots: tuple[int, ...]
    revoked: bool = False


class Rig:
    def __init__(self, source, *, slots=4, self_slots=24, **config):
        config = {"device": "cpu", "precision": "float32", "compile": False} | config
        self.config = ReplicaConfig("rig", str(source), **config)
        self.checkpoint = open_checkpoint(str(source))
        self.spec = self.checkpoint.spec
        self.runtime = choose_runtime(self.config)
        layout = Layout.of(self.spec, self.runtime.cache_dtype, slots, self_slots)
        self.pool = Pool.allocate(layout, self.runtime.device)
        self.encoder = load_encoder(self.config, self.checkpoint, self.runtime, self.pool)
        self.model = load_decoder(self.checkpoint, self.runtime)
        self.use(start_runner(self.model, self.pool, self.runtime, self.config.compile))

    def use(self, runner):
        self.reports = []
        self.runner = runner
        self.engine = Engine(runner, self.reports.extend)

    def encode(self, media, slot, full=False):
        self.encoder.write(self.encoder.encode([Window(bytes(media), full)]), [slot])

    def hold(self, cross_slot, self_slots):
        return Hold(next(_generations), cross_slot, tuple(self_slots))

    def job(self, hold, prompt, first_sequence=0, probe=None, **options):
        return DecodeJob(self.spec, hold, list(prompt), Options(**options), first_sequence, probe)

    def run(self, *jobs, gap=0):
        """Lets the jobs join `gap` turns apart, and returns the tokens reported for each."""
        for job in jobs:
            self.engine.scheduler.add(job)
            for _ in range(gap):
                self.engine.turn()
        while not self.engine.scheduler.idle:
            self.engine.turn()
        return [[t for r in self.reports if r.job is job for t in r.tokens] for job in jobs]
