"""Continuous batching, with chunked prefill. Plain integers: no torch, no threads.

Jobs join and leave between steps. The scheduler remembers which tokens each self slot holds, so
that a position which any slot of a lease has computed is kept or copied. Only a prompt's last
position is run again, for its logits.

A batch may be scheduled while the one before is in flight. Its rows then take their tokens on the
device, and a sequence that turns out to have ended has one row too many, which is ignored.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from decoder_svc.jobs import AlignJob, DecodeJob, Job, JobState, Probe
from decoder_svc.rows import EXTEND_TOKENS, PENDING, PrefillChunk, Row, SamplerOutput
from decoder_svc.sampling.beam_search import common_length
from model_runtime.config import PROMPT_ROWS, InvalidInput
from model_runtime.priority import Priority


class Fork(NamedTuple):
    source: int
    target: int
    length: int


@dataclass
class ScheduledBatch:
    """The work of one engine step, in the order in which it runs."""

    new_suppressions: list[DecodeJob] = field(default_factory=list)
    forks: list[Fork] = field(default_factory=list)
    extend: tuple[Job, PrefillChunk] | None = None
    rows: list[Row[float]] = field(default_factory=list)
    owners: list[tuple[DecodeJob, slice]] = field(default_factory=list)  # of the rows

    @property
    def predictable(self) -> bool:
        """Whether the next batch can be scheduled without this one's outputs. Beams need them."""
        return bool(self.rows) and all(job.params.num_beams == 1 for job, _ in self.owners)


@dataclass
class _Contents:
    generation: int = 0  # of the lease, and so of the media, that they were computed for
    tokens: list[int] = field(default_factory=list)
    probes: dict[Probe, float] = field(default_factory=dict)

    def prefix(self, length: int) -> "_Contents":
        probes = {probe: value for probe, value in self.probes.items() if probe.position < length}
        return _Contents(self.generation, self.tokens[:length], probes)


class Scheduler:
    def __init__(self, self_slots: int) -> None:
        # Every slot can generate at once, and there is always room for a prompt.
        self.max_rows = self_slots + PROMPT_ROWS
        self.positions = 0
        self.reused_positions = 0
        self._scratch_slot = self_slots
        self._slots = [_Contents() for _ in range(self_slots)]
        self._waiting: list[Job] = []
        self._running: list[Job] = []

    @property
    def idle(self) -> bool:
        return not self._waiting and not self._running

    def has_work(self, down_to: Priority) -> bool:
        return any(job.active for job in self._jobs(down_to))

    def has_urgent_work(self, down_to: Priority) -> bool:
        """Whether some job is of live audio, or has yet to give its first token."""
        jobs = self._jobs(down_to)
        return any(j.lease.priority is Priority.HIGH or j.state is JobState.PREFILL for j in jobs)

    def add(self, job: Job) -> None:
        self._waiting.append(job)

    def decoding(self) -> list[DecodeJob]:
        jobs = (job for job in self._running if job.state is JobState.DECODE)
        return [job for job in jobs if isinstance(job, DecodeJob)]

    def token_counts(self) -> dict[int, int]:
        return {slot: len(contents.tokens) for slot, contents in enumerate(self._slots)}

    def take_ended(self) -> list[Job]:
        """Removes what is complete, failed, cancelled or stale. No job leaves any other way."""
        ended = [
            job for job in self._waiting + self._running if not job.active and not job.in_flight
        ]
        for job in ended:
            (self._running if job in self._running else self._waiting).remove(job)
        return ended

    def schedule(self, down_to: Priority = Priority.LOW) -> ScheduledBatch:
        """Jobs of a lower priority than `down_to` sit this step out."""
        batch = ScheduledBatch()
        # First, since forks run before the batch's rows, and so cannot copy their positions.
        for job in list(self._waiting):
            if not any(self._holds_up(other, job) for other in self._running):
                self._start(job, batch)
        running = [job for job in self._running if job.lease.priority <= down_to]
        for job in running:
            if isinstance(job, DecodeJob) and job.active and self._is_prefilled(job):
                self._schedule_decode(job, batch)
        for job in running:
            if job.state is JobState.PREFILL and job.active and not self._is_prefilled(job):
                self._schedule_prefill(job, batch)
        return batch

    def update(self, batch: ScheduledBatch, outputs: Sequence[SamplerOutput]) -> None:
        """Takes the batches in the order in which they were scheduled."""
        if batch.extend:
            job, chunk = batch.extend
            job.in_flight -= 1
            if chunk.start + len(chunk.tokens) == len(job.prompt):  # Only alignment gets here.
                job.state = JobState.FINISHED
        for job, place in batch.owners:
            job.in_flight -= 1
            try:
                if job.active:
                    self._update(job, batch.rows[place], outputs[place])
            except (InvalidInput, ArithmeticError) as error:
                job.state, job.error = JobState.FAILED, error

    def _jobs(self, down_to: Priority) -> list[Job]:
        return [job for job in self._waiting + self._running if job.lease.priority <= down_to]

    def _is_prefilled(self, job: Job) -> bool:
        return len(self._slots[job.slots[0]].tokens) >= len(job.prompt)

    def _update(
        self, job: DecodeJob, rows: Sequence[Row[float]], outputs: Sequence[SamplerOutput]
    ) -> None:
        # The probe is taken before any logits processor, so only the model itself can spoil it.
        if any(math.isnan(output.probe_probability) for output in outputs):
            raise ArithmeticError("the model's numbers overflowed; serve it in bfloat16 or float32")
        contents = self._slots[job.slots[0]]
        if job.state is JobState.PREFILL:
            for row, output in zip(rows, outputs, strict=True):
                if job.probe and job.probe.position == row.position:
                    job.probe_probability = contents.probes[job.probe] = output.probe_probability
            if rows[-1].position + 1 < len(job.prompt):
                return
            outputs = outputs[-1:]
        if contents.tokens[-1] == PENDING:
            contents.tokens[-1] = outputs[0].token
        job.forks = job.search.advance(outputs)
        job.state = JobState.FINISHED if job.search.result else JobState.DECODE

    @staticmethod
    def _holds_up(running: Job, waiting: Job) -> bool:
        # A job of the same lease that is in prefill may be computing a shared prefix.
        same_lease = running.lease.generation == waiting.lease.generation
        return same_lease and (
            running.state is JobState.PREFILL or bool({*running.slots} & {*waiting.slots})
        )

    def _start(self, job: Job, batch: ScheduledBatch) -> None:
        self._waiting.remove(job)
        self._running.append(job)
        target = job.slots[0]
        source = max((target, *job.lease.self_slots), key=lambda slot: self._reusable(job, slot))
        length = self._reusable(job, source)
        self._fork(source, target, length, batch)
        self._slots[target].generation = job.lease.generation
        self.reused_positions += length
        if isinstance(job, DecodeJob):
            if job.probe:
                job.probe_probability = self._slots[target].probes.get(job.probe)
            if job.params.suppresses_tokens:
                batch.new_suppressions.append(job)

    def _reusable(self, job: Job, slot: int) -> int:
        contents = self._slots[slot]
        if contents.generation != job.lease.generation:
            return 0
        end = _first_output(job, contents)
        return common_length(contents.tokens, job.prompt[:end])

    def _fork(self, source: int, target: int, length: int, batch: ScheduledBatch) -> None:
        if length and source != target:
            batch.forks.append(Fork(source, target, length))
        self._slots[target] = self._slots[source].prefix(length)

    def _schedule_decode(self, job: DecodeJob, batch: ScheduledBatch) -> None:
        if job.in_flight:
            position = len(self._slots[job.slots[0]].tokens)
            if position + 1 - len(job.prompt) < job.max_new_tokens:
                self._add_rows(job, [(PENDING, position, job.slots[0])], batch)
            return
        beams = job.search.live
        position = len(job.prompt) + len(beams[0].tokens) - 1
        for source, target in job.forks:
            self._fork(source, target, position, batch)
        self._add_rows(job, [(beam.tokens[-1], position, beam.slot) for beam in beams], batch)

    def _schedule_prefill(self, job: Job, batch: ScheduledBatch) -> None:
        slot = job.slots[0]
        start = len(self._slots[slot].tokens)
        if isinstance(job, DecodeJob) and len(job.prompt) - start <= PROMPT_ROWS:
            end = min(len(job.prompt), start + self.max_rows - len(batch.rows))
            if end > start:
                self._add_rows(job, [(job.prompt[i], i, slot) for i in range(start, end)], batch)
        elif batch.extend is None:  # One chunk a step, so that the others' tokens keep coming.
            whole = isinstance(job, AlignJob)
            end = len(job.prompt) if whole else _first_output(job, self._slots[slot])
            tokens = job.prompt[start : min(end, start + EXTEND_TOKENS)]
            cross = job.lease.cross_slot, job.lease.cross_length
            batch.extend = job, PrefillChunk(tokens, start, slot, *cross)
            self._slots[slot].tokens += tokens
            self.positions += len(tokens)
            job.in_flight += 1

    def _add_rows(
        self, job: DecodeJob, places: list[tuple[int, int, int]], batch: ScheduledBatch
    ) -> None:
        batch.owners.append((job, slice(len(batch.rows), len(batch.rows) + len(places))))
        batch.rows += (job.row(*place, self._scratch_slot) for place in places)
        for token, _, slot in places:
            self._slots[slot].tokens.append(token)
        self.positions += len(places)
        job.in_flight += 1


def _first_output(job: Job, contents: _Contents) -> int:
    if isinstance(job, DecodeJob) and job.probe and job.probe not in contents.probes:
        return job.probe.position
    return job.first_output
