"""The decode loop. It runs on one thread, and waits for nothing but work and the device."""

import queue
import time
from collections.abc import Callable
from dataclasses import dataclass

from decoder_svc.jobs import DecodeJob, Job
from decoder_svc.runner import Runner
from decoder_svc.scheduler import Scheduler
from model_runtime.activity import Activity

# A job's first token is reported at once, and later ones this often: a message for every token
# would cost a good part of making it on a CPU, and more than that on a GPU.
_REPORT_SECONDS = 0.05


@dataclass(frozen=True)
class Report:
    job: Job
    tokens: tuple[int, ...] = ()  # new since the last report
    logprobs: tuple[float, ...] = ()
    last: bool = False  # Nothing that was launched can write to the job's slots any more.


class Engine:
    def __init__(self, runner: Runner, deliver: Callable[[list[Report]], None]) -> None:
        """`deliver` is called on the engine's thread, and must not block."""
        self.runner = runner
        self.scheduler = Scheduler(runner.decoder.pool.scratch_self)
        self.activity = Activity()
        self.steps = 0
        self.rows = 0
        self._deliver = deliver
        self._inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._reported: dict[DecodeJob, tuple[int, float]] = {}  # tokens so far, and when

    def submit(self, job: Job) -> None:
        self._inbox.put(job)

    def stop(self) -> None:
        self._inbox.put(None)

    def run(self) -> None:
        while True:
            while self.scheduler.idle or not self._inbox.empty():
                if (job := self._inbox.get()) is None:
                    return
                self.scheduler.add(job)
            with self.activity:
                self.turn()

    def turn(self) -> None:
        ended = self.scheduler.take_ended()  # Stale rows are dropped here, before launch.
        turn = self.scheduler.plan()
        self.runner.launch(turn)
        self._report(ended, [job for job, _ in turn.owners])  # While a GPU runs the step.
        self.scheduler.advance(turn, self.runner.collect())
        self.steps += bool(turn.rows)
        self.rows += len(turn.rows)

    def _report(self, ended: list[Job], running: list[DecodeJob]) -> None:
        now, reports = time.monotonic(), []
        for job in running:
            sent, when = self._reported.get(job, (0, 0.0))
            if now - when >= _REPORT_SECONDS and (settled := job.search.settled()) > sent:
                best = job.search.live[0]
                reports.append(Report(job, best.tokens[sent:settled], best.logprobs[sent:settled]))
                self._reported[job] = settled, now
        reports += map(self._last_report, ended)
        if reports:
            self._deliver(reports)

    def _last_report(self, job: Job) -> Report:
        if isinstance(job, DecodeJob):
            sent, _ = self._reported.pop(job, (0, 0.0))
            if result := job.search.result:
                stopped = result.tokens[-1] == self.runner.decoder.model.spec.stop_token
                new = slice(sent, len(result.tokens) - stopped)
                return Report(job, result.tokens[new], result.logprobs[new], last=True)
        return Report(job, last=True)
