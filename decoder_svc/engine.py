"""The decode loop. It runs on one thread, and never waits for a client."""

import contextlib
import queue
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from decoder_svc.graphs import Collect
from decoder_svc.jobs import DecodeJob, Job
from decoder_svc.runner import ModelRunner
from decoder_svc.scheduler import ScheduledBatch, Scheduler
from model_runtime.priority import Priority
from model_runtime.tasks import Activity

# A job's first token is reported at once, and later ones this often: a message for every token
# would cost a good part of making it on a CPU, and more than that on a GPU.
_REPORT_SECONDS = 0.05
# How long running text waits for the encoder: so many times its last step, within these seconds. A
# step reads all the weights however few its rows are, so on a CPU it pays to let the windows that
# are being encoded join first.
_DELAY_STEPS = 12
_MIN_DELAY, _MAX_DELAY = 0.2, 0.6
# Text that gives way to more urgent work still gets a step this often.
_LONGEST_YIELD = 0.25


@dataclass(frozen=True)
class EngineOutput:
    job: Job
    tokens: tuple[int, ...] = ()  # new since the last report
    logprobs: tuple[float, ...] = ()
    last: bool = False  # Nothing that was launched can write to the job's slots any more.


class DecodeEngine:
    def __init__(self, runner: ModelRunner, deliver: Callable[[list[EngineOutput]], None]) -> None:
        """`deliver` is called on the engine's thread, and must not block."""
        self.runner = runner
        self.scheduler = Scheduler(runner.state.kv_cache.scratch_self)
        self.activity = Activity()
        self.steps = 0
        self.rows = 0
        self._deliver = deliver
        self._inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()  # None only wakes it.
        self._encoder_busy = False
        self._yield_to = Priority.LOW
        self._all_stepped_at = 0.0
        self._stopped = False
        self._in_flight: deque[tuple[ScheduledBatch, Collect]] = deque()
        self._reported: dict[DecodeJob, tuple[int, float]] = {}  # tokens so far, and when

    def submit(self, job: Job) -> None:
        self._inbox.put(job)

    def set_contention(self, yield_to: Priority, encoder_busy: bool) -> None:
        """CPU only: leaves the cores to urgent work, and waits for the encoder so batches grow."""
        if self._yield_to is Priority.LOW:
            self._all_stepped_at = time.monotonic()
        wakes = yield_to != self._yield_to or not encoder_busy
        self._yield_to, self._encoder_busy = yield_to, encoder_busy
        if wakes:
            self._inbox.put(None)

    def stop(self) -> None:
        self._stopped = True
        self._inbox.put(None)

    def run(self) -> None:
        while not self._stopped:
            self._take_jobs()
            if not self.scheduler.idle:
                with self.activity:
                    self.step()
        self._collect(leave=0)

    def step(self) -> None:
        ended = self.scheduler.take_ended()  # Stale rows are dropped here, before launch.
        batch = self.scheduler.schedule(down_to := self._down_to())
        self._in_flight.append((batch, self.runner.launch(batch)))
        self._report(ended)
        # A GPU runs this batch while the host takes in the last one and prepares the next.
        self._collect(leave=int(self.runner.captured and batch.predictable))
        if down_to is Priority.LOW:
            self._all_stepped_at = time.monotonic()

    def _collect(self, leave: int) -> None:
        while len(self._in_flight) > leave:
            batch, collect = self._in_flight.popleft()
            self.scheduler.update(batch, collect())
            self.steps += bool(batch.rows)
            self.rows += len(batch.rows)

    def _until_all_step(self) -> float:
        return max(0.0, self._all_stepped_at + _LONGEST_YIELD - time.monotonic())

    def _down_to(self) -> Priority:
        return self._yield_to if self._until_all_step() else Priority.LOW

    def _take_jobs(self) -> None:
        delay, down_to = 0.0, self._down_to()
        if down_to < Priority.LOW and not self.scheduler.has_work(down_to):
            delay = self._until_all_step()
        elif self._encoder_busy and not self.scheduler.has_urgent_work(down_to):
            wanted = _DELAY_STEPS * self.activity.last_seconds
            delay = min(max(wanted, _MIN_DELAY), _MAX_DELAY)
        if delay:
            self._report(self.scheduler.take_ended())
        with contextlib.suppress(queue.Empty):
            job = self._inbox.get(timeout=None if self.scheduler.idle else delay)
            while True:
                if job:
                    self.scheduler.add(job)
                job = self._inbox.get_nowait()

    def _report(self, ended: list[Job]) -> None:
        now, reports = time.monotonic(), []
        for job in self.scheduler.decoding():
            sent, when = self._reported.get(job, (0, 0.0))
            if now - when >= _REPORT_SECONDS and (settled := job.search.settled()) > sent:
                best = job.search.live[0]
                reports.append(
                    EngineOutput(job, best.tokens[sent:settled], best.logprobs[sent:settled])
                )
                self._reported[job] = settled, now
        reports += map(self._last_report, ended)
        if reports:
            self._deliver(reports)

    def _last_report(self, job: Job) -> EngineOutput:
        if isinstance(job, DecodeJob):
            sent, _ = self._reported.pop(job, (0, 0.0))
            if result := job.search.result:
                stopped = result.tokens[-1] == self.runner.state.model.spec.eos_token_id
                new = slice(sent, len(result.tokens) - stopped)
                return EngineOutput(job, result.tokens[new], result.logprobs[new], last=True)
        return EngineOutput(job, last=True)
