"""The five faults of transformers' static cache that docs/cache.md lists, and that end here.

The fifth needs the daemon, and is in tests/cache_daemon/test_service.py.
"""

import numpy as np
import pytest
import torch

from benchmarks.rig import Rig
from decoder_svc.step import fork
from tests.support.decoding import expected_tokens, make_jobs, mixed_requests

OPTIONS = {"max_new_tokens": 6, "min_new_tokens": 6, "no_repeat_ngram_size": 1}


def test_one_cache_serves_every_batch_size_in_any_order_and_in_place(toy):
    expected = [expected_tokens(toy.oracle, one, toy.prompt, OPTIONS) for one in toy.encoded]
    memory = toy.kv_cache.self_kv.numpy()  # What another process would see.
    for size in [8, 4, 2, 1, *range(24, 0, -2), *range(1, 24, 2)]:
        memory[:, :, :24] = np.nan
        texts = toy.run(*make_jobs(toy, [(i % 4, toy.prompt, OPTIONS) for i in range(size)]))
        assert texts == [expected[i % 4] for i in range(size)]
        written = np.isfinite(memory[:, :, :24]).all(axis=(0, 1, 3, 5)).sum(axis=1)
        assert written.tolist() == [len(toy.prompt) + 5] * size + [0] * (24 - size)


@pytest.mark.parametrize("extra", [0, 70])
def test_a_row_reads_its_cross_slot_only_as_far_as_its_own_length(toy, extra):
    prompt, lengths = toy.prompt + [111] * extra, [3, toy.encoded[1].shape[1] // 2]
    jobs = make_jobs(toy, [(slot, prompt, OPTIONS) for slot in range(2)])
    for slot, length in enumerate(lengths):
        jobs[slot].lease.cross_length = length
        toy.kv_cache.cross_kv[:, :, slot, :, length:] = torch.nan
    texts = toy.run(*jobs)
    for slot, length in enumerate(lengths):
        toy.encode(toy.windows[slot], slot)
        cut = toy.encoded[slot][:, :length]
        assert texts[slot] == expected_tokens(toy.oracle, cut, prompt, OPTIONS)


@pytest.mark.parametrize(
    "toy",
    ["whisper_toy", *(pytest.param(n, marks=pytest.mark.slow) for n in ("blip_toy", "canary_toy"))],
    indirect=True,
)
def test_nothing_recompiles_after_warm_up(toy):
    """Through torch.compile, as on a GPU. What is compiled ahead of time cannot recompile."""
    rig = Rig(toy.checkpoint.folder.path)
    rig.runner.use_compiler()
    assert (rig.runner.mode, rig.runner.warnings) == ("compiled", [])
    for slot, media in enumerate(toy.windows):
        rig.encode(media, slot)
    requests = mixed_requests(toy.spec, windows=4)
    requests += [
        (1, toy.prompt, OPTIONS | {"temperature": 0.8, "seed": 1, "top_p": 0.9}),
        (2, toy.prompt, OPTIONS | {"suppressed": ((120,), (121, 122))}),
    ]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert rig.run(*make_jobs(rig, requests), gap=1) == toy.run(*make_jobs(toy, requests))
        lengths = [(0, toy.prompt * 2, {"max_new_tokens": i + 1}) for i in range(24)]
        assert rig.run(*make_jobs(rig, lengths)) == toy.run(*make_jobs(toy, lengths))
    assert rig.runner.recompilations == 0


@pytest.mark.parametrize("extra", [0, 7, 200])
def test_each_position_is_computed_once(toy, extra, monkeypatch):
    """Counted where the model is called, and not by the scheduler that is under test."""
    computed, forward = [], type(toy.model).forward

    def counting(model, tokens, positions, *attend):
        computed.extend(positions.tolist())
        return forward(model, tokens, positions, *attend)

    monkeypatch.setattr(type(toy.model), "forward", counting)
    prompt, before = toy.prompt + [111] * extra, toy.engine.scheduler.positions
    toy.run(toy.job(toy.lease(0, [0]), prompt, **OPTIONS))
    assert computed == list(range(len(prompt) + 5))
    assert toy.engine.scheduler.positions - before == len(computed)


def test_a_fork_carries_both_keys_and_values(toy):
    toy.run(toy.job(toy.lease(0, [0]), toy.prompt, **OPTIONS))
    self_kv = toy.kv_cache.self_kv
    self_kv[:, :, 1] = torch.nan
    fork(toy.runner.state, source=0, target=1, length=5)
    assert torch.equal(self_kv[:, :, 1, :, :5], self_kv[:, :, 0, :, :5])
    assert not torch.equal(self_kv[:, 0, 1, :, :5], self_kv[:, 1, 1, :, :5])


def test_prompts_of_different_lengths_share_a_batch_and_a_prefix_with_no_padding(toy):
    prefix = [*toy.prompt, *range(110, 130)]
    prompts = [[*prefix, 140], [*prefix, *range(150, 165)], [*prefix, 141, 142, 143]]
    lease, before = toy.lease(2, [3, 4, 5]), toy.engine.scheduler.positions
    texts = toy.run(*(toy.job(lease, prompt, i, **OPTIONS) for i, prompt in enumerate(prompts)))
    assert texts == [expected_tokens(toy.oracle, toy.encoded[2], p, OPTIONS) for p in prompts]
    assert toy.engine.scheduler.positions - before == len(prefix) + (1 + 15 + 3) + 3 * 5


def test_a_prefix_is_never_shared_between_media(toy):
    prompt = [*toy.prompt, *range(110, 130)]
    toy.run(toy.job(toy.lease(0, [0]), prompt, **OPTIONS))
    before = toy.engine.scheduler.reused_positions
    (text,) = toy.run(toy.job(toy.lease(1, [0]), prompt, **OPTIONS))
    assert text == expected_tokens(toy.oracle, toy.encoded[1], prompt, OPTIONS)
    assert toy.engine.scheduler.reused_positions == before


def test_slots_full_of_nans_do_not_harm_their_next_owners(toy):
    requests = mixed_requests(toy.spec, windows=4)
    clean = toy.run(*make_jobs(toy, requests))
    toy.kv_cache.cross_kv.fill_(torch.nan)
    toy.kv_cache.self_kv.fill_(torch.nan)
    for slot, media in enumerate(toy.windows):
        toy.encode(media, slot)
    assert toy.run(*make_jobs(toy, requests), gap=1) == clean


def test_a_revoked_job_launches_nothing_more(toy):
    job = toy.job(toy.lease(0, [0, 1, 2]), toy.prompt, num_beams=3, min_new_tokens=50)
    toy.engine.scheduler.add(job)
    for _ in range(4):
        toy.engine.step()
    job.lease.revoked = True
    toy.kv_cache.self_kv[:, :, :3] = torch.arange(3.0).view(3, 1, 1, 1)
    before = toy.kv_cache.self_kv[:, :, :3].clone()
    toy.run(toy.job(toy.lease(1, [3]), toy.prompt, **OPTIONS))
    assert torch.equal(toy.kv_cache.self_kv[:, :, :3], before)
    assert [report.last for report in toy.reports if report.job is job].count(True) == 1
    assert not job.complete


def test_transformers_own_decoder_reads_a_slot_as_its_cache(toy):
    toy.kv_cache.self_kv.zero_()  # Its attention masks unused positions, but reads them.
    job = toy.job(toy.lease(2, [5]), [*toy.prompt, 120, 121], max_new_tokens=4, min_new_tokens=4)
    (text,) = toy.run(job)
    length = len(job.prompt) + 2
    cache = toy.kv_cache.as_cache(slice(2, 3), slice(5, 6), length, job.lease.cross_length)
    assert (
        cache.cross_attention_cache.layers[0].keys.data_ptr()
        == toy.kv_cache.cross_kv[0, 0, 2].data_ptr()
    )
    # With no encoder output to go by, all that it knows of the window is in the slot.
    unknown = torch.full_like(toy.encoded[2], torch.nan)
    logits = toy.oracle.logits(unknown, text[2:3], cache=cache, use_cache=True)[-1]
    assert logits.argmax() == text[3]
    whole = toy.oracle.logits(toy.encoded[2], [*job.prompt, *text[:3]])[-1]
    torch.testing.assert_close(logits, whole, atol=1e-4, rtol=0)
