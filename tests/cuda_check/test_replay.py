"""The real scheduler over a stand-in for capture, which freezes what a CUDA graph would."""

import dataclasses
import logging

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from decoder_svc import runner as runner_module
from decoder_svc.graphs import bucket_sizes
from decoder_svc.runner import ModelRunner
from decoder_svc.step import step
from model_runtime.config import ReplicaConfig, StartupError
from model_runtime.devices import choose_runtime
from model_runtime.kernels.backends import REFERENCE
from tests.support.decoding import make_jobs, mixed_requests

pytestmark = pytest.mark.cuda_check


def trace_once(launch):
    """Replays the same operators on the same buffers, with every Python value as it was."""
    return make_fx(launch)()


@pytest.fixture
def few_buckets(monkeypatch):
    monkeypatch.setattr(runner_module, "bucket_sizes", lambda most: [1, 8, most])


@pytest.fixture
def eager(toy):
    runner = toy.runner
    yield runner
    toy.use(runner)


def test_replayed_steps_give_the_eager_tokens_and_spare_rows_harm_no_slot(toy, eager, few_buckets):
    requests = mixed_requests(toy.spec, windows=4)
    requests.append((1, toy.prompt, {"temperature": 1.0, "seed": 4, "max_new_tokens": 9}))
    requests.append((2, toy.prompt, {"allowed_tokens": (7, 8, 9), "max_new_tokens": 3}))
    expected = toy.run(*make_jobs(toy, requests))
    runner = ModelRunner(toy.model, toy.kv_cache)
    runner.use_graphs(trace_once)
    assert (runner.mode, runner.warnings) == ("cuda-graphs", [])
    toy.use(runner)
    jobs = make_jobs(toy, requests)
    bystanders = slice(jobs[-1].slots[-1] + 1, toy.kv_cache.scratch_self)
    toy.kv_cache.self_kv[:, :, bystanders] = 7
    cross = toy.kv_cache.cross_kv.clone()
    assert toy.run(*jobs, gap=2) == expected
    assert toy.kv_cache.self_kv[:, :, bystanders].unique().tolist() == [7]
    assert torch.equal(toy.kv_cache.cross_kv, cross)


@pytest.fixture
def captured(toy, eager, few_buckets):
    runner = ModelRunner(toy.model, toy.kv_cache)
    runner.use_graphs(trace_once)
    assert runner.captured
    return runner


def test_a_step_that_is_launched_ahead_changes_no_text_and_outlives_no_job(toy, captured):
    eos = toy.spec.eos_token_id
    params = {"allowed_tokens": (eos, 120, 121, 122), "temperature": 50.0, "max_new_tokens": 12}
    prompt = toy.prompt[:4]  # So that one step has rows for all eight.
    requests = [(i % 4, prompt, params | {"seed": i}) for i in range(8)]
    expected = toy.run(*make_jobs(toy, requests))
    assert len({len(text) for text in expected}) > 2  # They end where the host cannot foresee.
    toy.use(captured)
    jobs, scheduler = make_jobs(toy, requests), toy.engine.scheduler
    for job in jobs:
        scheduler.add(job)
    toy.engine.step()
    assert all(job.in_flight == 1 and not job.search.live[0].tokens for job in jobs)
    while not scheduler.idle:
        toy.engine.step()
        assert not any(output.last and output.job.in_flight for output in toy.reports)
    assert [[t for o in toy.reports if o.job is job for t in o.tokens] for job in jobs] == expected

    # What the slot holds is known, although the host never sent it.
    job, text = max(zip(jobs, expected, strict=True), key=lambda pair: len(pair[1]))
    toy.run(toy.job(job.lease, [*prompt, *text], max_new_tokens=1))
    assert scheduler.reused_positions == len(prompt) + len(text) - 1


def test_a_revoked_job_ends_only_after_its_step_in_flight(toy, captured):
    toy.use(captured)
    toy.engine.scheduler.add(job := toy.job(toy.lease(0, [0]), toy.prompt, min_new_tokens=50))
    toy.engine.step()
    job.lease.revoked, launched = True, toy.engine.scheduler.positions
    toy.engine.step()
    assert not toy.reports and not job.in_flight
    toy.engine.step()
    assert toy.reports[-1].last and toy.engine.scheduler.positions == launched


def test_a_value_frozen_by_capture_fails_the_self_test_loudly(
    toy, eager, few_buckets, monkeypatch, caplog
):
    def reads_on_the_host(decoder, inputs):
        return step(decoder, torch.from_numpy(inputs.numpy().copy()))

    expected = toy.run(toy.job(toy.lease(0, [0]), toy.prompt, max_new_tokens=5))
    monkeypatch.setattr(runner_module, "step", reads_on_the_host)
    runner = ModelRunner(toy.model, toy.kv_cache)
    runner.use_graphs(trace_once)
    assert runner.mode == "eager" and "differs from the eager step" in runner.warnings[0]
    assert [record.levelno for record in caplog.records] == [logging.ERROR]
    toy.use(runner)
    assert toy.run(toy.job(toy.lease(0, [0]), toy.prompt, max_new_tokens=5)) == expected


def test_a_kernel_that_reads_beyond_its_row_fails_the_self_test(toy):
    def attend(queries, kv_cache, layer, slots, lengths, split):
        whole = torch.full_like(lengths, kv_cache.shape[4])
        return REFERENCE.attend(queries, kv_cache, layer, slots, whole if split else lengths, split)

    runner = ModelRunner(toy.model, toy.kv_cache)
    runner.use_kernel(dataclasses.replace(REFERENCE, name="faulty", attend=attend))
    assert runner.state.backend is REFERENCE and "self-test" in runner.warnings[0]
    runner.use_kernel(dataclasses.replace(REFERENCE, name="sound"))
    assert runner.state.backend.name == "sound"


def test_buckets_reach_the_largest_batch():
    assert bucket_sizes(72) == [1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 72]
    assert bucket_sizes(12) == [1, 2, 4, 8, 12]


def test_cuda_without_cuda_is_a_clear_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(StartupError, match=r"--device cuda: CUDA is not available, because"):
        choose_runtime(ReplicaConfig("m", "m", device="cuda"))
