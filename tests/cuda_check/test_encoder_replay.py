"""The encoder's buckets and graphs, over a stand-in for capture."""

import asyncio

import pytest
import torch

from benchmarks import random_models
from benchmarks.rig import Rig
from encoder_svc.batcher import Batcher
from encoder_svc.layers import EncoderInput
from model_runtime.priority import Priority, Ticket
from slotstream_protos.internal.cache_pb2 import LeaseId
from tests.cuda_check.test_replay import trace_once

pytestmark = pytest.mark.cuda_check


def use_graphs(rig, capture=trace_once, buckets=1):
    """Tracing is slow, so it keeps to two batch sizes and the first buckets."""
    rig.encoder.buckets = rig.encoder.buckets[:buckets]
    rig.encoder_runner.use_graphs(capture, batch_sizes=(1, 2))
    return rig.encoder_runner


def window(rig, seed, seconds):
    return EncoderInput(random_models.random_media(rig.spec, seed, seconds))


@pytest.fixture
def canary(tmp_path):
    return Rig(random_models.canary_toy(tmp_path))


def test_replayed_batches_fill_their_slots_as_single_eager_windows_do(toy):
    windows = [window(toy, seed, seconds) for seed, seconds in enumerate((0.7, 4.3, 2))]
    rig, slots = Rig(toy.checkpoint.folder.path), [2, 0, 3]
    for slot, each in zip(slots, windows, strict=True):
        rig.encode_batch([each], [slot])
    expected = rig.kv_cache.cross_kv.clone()
    runner = use_graphs(rig)
    assert (runner.mode, runner.warnings) == ("cuda-graphs", [])
    rig.kv_cache.cross_kv.fill_(7)
    rig.encoder.forward = None  # Only a graph can do it now.
    runner.launch(windows[:2], slots[:2])
    runner.launch(windows[2:], slots[2:])
    for slot in slots:
        length = rig.cross_lengths[slot]
        ours, theirs = (x[:, :, slot, :, :length] for x in (rig.kv_cache.cross_kv, expected))
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)
    assert rig.kv_cache.cross_kv[:, :, 1].unique().tolist() == [7]


@pytest.mark.parametrize("method", ["forward", "write"])
def test_sizes_or_slots_frozen_by_capture_fail_the_self_test(canary, method, caplog):
    sound = getattr(canary.encoder, method)

    def reads_on_the_host(first, second, *rest):
        return sound(first, torch.from_numpy(second.numpy().copy()), *rest)

    setattr(canary.encoder, method, reads_on_the_host)
    runner = use_graphs(canary)
    assert runner.mode == "eager" and "differs from the eager pass" in runner.warnings[0]
    assert "SLOW PATH" in caplog.text


def test_a_window_is_padded_to_its_own_bucket_and_exact_in_the_last(tmp_path):
    rig = Rig(random_models.whisper_toy(tmp_path), precision="bfloat16", cached_tail=True)
    runner = use_graphs(rig, lambda launch: launch, buckets=6)
    shapes = [runner.measure(window(rig, 0, seconds)) for seconds in (1, 2, 2.1, 22, 22.1, 30)]
    assert [shape.size / 4 / 16_000 for shape in shapes] == [5, 5, 10, 25, 30, 30]
    assert [shape.exact for shape in shapes] == [False] * 4 + [True] * 2


async def test_a_batch_is_the_oldest_window_and_others_of_its_bucket(canary):
    batcher = Batcher(use_graphs(canary, lambda launch: launch, buckets=2), None, None)
    calls = [
        asyncio.create_task(
            batcher.encode(LeaseId(generation=i), window(canary, i, seconds), Ticket())
        )
        for i, seconds in enumerate((1, 7, 2, 3, 9))
    ]
    await asyncio.sleep(0)
    batches = [
        [waiting.lease.generation for waiting in batcher._take(set(Priority))] for _ in range(4)
    ]
    assert batches == [[0, 2], [1, 4], [3], []]
    for call in calls:
        call.cancel()
