"""The loop on its own thread, while the encoder wants the cores."""

import queue
import threading

import pytest

from decoder_svc import engine as engine_module
from decoder_svc.engine import DecodeEngine
from model_runtime.priority import Priority


@pytest.fixture
def waiting_engine(toy, monkeypatch):
    for bound in ("_MIN_DELAY", "_MAX_DELAY"):
        monkeypatch.setattr(engine_module, bound, 3600)
    reports = queue.Queue()
    engine = DecodeEngine(toy.runner, lambda batch: [reports.put(report) for report in batch])
    engine.set_contention(Priority.LOW, encoder_busy=True)
    thread = threading.Thread(target=engine.run)
    thread.start()
    yield engine, lambda: reports.get(timeout=30)
    engine.stop()
    thread.join()


def test_text_waits_for_the_encoder_after_its_first_token(toy, waiting_engine):
    engine, next_report = waiting_engine
    engine.submit(toy.job(toy.lease(0, [0]), toy.prompt, min_new_tokens=9, max_new_tokens=9))
    report = next_report()
    assert (len(report.tokens), report.last, engine.steps) == (1, False, 1)
    engine.set_contention(Priority.LOW, encoder_busy=False)
    while not report.last:
        report = next_report()
    assert engine.steps == 9


def test_live_text_does_not_wait(toy, waiting_engine):
    engine, next_report = waiting_engine
    job = toy.job(toy.lease(0, [0]), toy.prompt, min_new_tokens=9, max_new_tokens=9)
    job.lease.priority = Priority.HIGH
    engine.submit(job)
    while not next_report().last:
        pass
    assert job.complete


@pytest.mark.parametrize("beams", [1, 2])
def test_a_job_with_no_token_left_fails_alone_while_the_encoder_is_busy(toy, waiting_engine, beams):
    engine, next_report = waiting_engine
    params = {"allowed_tokens": (7,), "suppressed": ((7,),), "num_beams": beams}
    engine.submit(stuck := toy.job(toy.lease(0, [0, 1]), toy.prompt, **params))
    assert next_report().last and "no usable token" in str(stuck.error)
    engine.submit(fine := toy.job(toy.lease(0, [2]), toy.prompt, max_new_tokens=1))
    assert next_report().last and fine.complete


@pytest.mark.parametrize(("longest_yield", "low_ends"), [(3600, False), (0.01, True)])
def test_low_priority_gives_way_but_not_for_ever(
    toy, waiting_engine, monkeypatch, longest_yield, low_ends
):
    engine, next_report = waiting_engine
    monkeypatch.setattr(engine_module, "_LONGEST_YIELD", longest_yield)
    engine.set_contention(Priority.NORMAL, encoder_busy=False)
    low, normal = (
        toy.job(toy.lease(n, [n]), toy.prompt, min_new_tokens=9, max_new_tokens=9) for n in (0, 1)
    )
    low.lease.priority = Priority.LOW
    for job in low, normal:
        engine.submit(job)
    while not (normal.complete and low.complete == low_ends):
        next_report()
    assert bool(low.search.live[0].tokens) == low_ends
    engine.set_contention(Priority.LOW, encoder_busy=False)
    while not low.complete:
        next_report()
