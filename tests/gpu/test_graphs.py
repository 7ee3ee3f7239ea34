import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.oracle import Oracle
from benchmarks.random_models import random_media, start_prompt, whisper_toy
from benchmarks.rig import Rig
from decoder_svc.alignment import align
from decoder_svc.jobs import align_job
from decoder_svc.rows import plain_row
from decoder_svc.runner import ModelRunner
from decoder_svc.scheduler import ScheduledBatch
from encoder_svc.layers import EncoderInput
from model_runtime.checkpoint import open_checkpoint
from model_runtime.devices import CudaCapture
from tests.support.decoding import assert_logprobs_match, expected_tokens, make_jobs, mixed_requests

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def oracle(folder):
    return Oracle(open_checkpoint(str(folder)), "cuda")


@pytest.fixture(scope="module")
def windows(oracle):
    return [random_media(oracle.spec, seed, seconds=5 + 8 * seed) for seed in range(4)]


@pytest.fixture(scope="module")
def encoded(oracle, windows):
    return oracle.encode_each(windows)


def captured_rig(folder, windows, precision, compile):
    rig = Rig(folder, device="cuda", precision=precision, compile=compile)
    assert rig.runner.warnings == []
    assert (rig.runner.mode, rig.runner.state.backend.attention) == ("cuda-graphs", "triton")
    rig.encoder_runner.use_graphs(CudaCapture(), batch_sizes=(4,))
    assert (rig.encoder_runner.mode, rig.encoder_runner.warnings) == ("cuda-graphs", [])
    rig.kv_cache.self_kv[:, :, : rig.kv_cache.scratch_self] = torch.nan
    rig.encode_batch([EncoderInput(media) for media in windows], range(4))
    return rig


@pytest.fixture(scope="module")
def half(folder, windows):
    return captured_rig(folder, windows, "float16", compile=True)


def test_float32_graphs_give_transformers_tokens(folder, windows, oracle, encoded):
    rig = captured_rig(folder, windows, "float32", compile=False)
    requests = mixed_requests(rig.spec, windows=4)
    expected = [expected_tokens(oracle, encoded[slot], *rest) for slot, *rest in requests]
    assert rig.run(*make_jobs(rig, requests), gap=2) == expected

    fallback = ModelRunner(rig.model, rig.kv_cache)  # What runs if the kernel fails its self-test.
    fallback.use_graphs(CudaCapture())
    assert (fallback.mode, fallback.state.backend.attention) == ("cuda-graphs", "reference")
    rig.use(fallback)
    assert rig.run(*make_jobs(rig, requests), gap=2) == expected


def assert_follows_float32(rig, oracle, encoded, tolerance):
    prompt = start_prompt(rig.spec)
    requests = [(i % 4, prompt + [200] * i, {"max_new_tokens": 8 + i}) for i in range(13)]
    jobs = make_jobs(rig, requests)
    rig.run(*jobs, gap=1)
    for job in jobs:
        assert_logprobs_match(job, oracle, encoded[job.lease.cross_slot], tolerance)


def test_compiled_float16_graphs_follow_float32(half, oracle, encoded):
    assert_follows_float32(half, oracle, encoded, tolerance=0.05)
    assert half.runner.recompilations == 0


def test_bfloat16_graphs_follow_float32(folder, windows, oracle, encoded):
    rig = captured_rig(folder, windows, "bfloat16", compile=False)
    assert_follows_float32(rig, oracle, encoded, tolerance=0.4)


def test_compiled_rules_give_the_eager_rules_tokens(half):
    """Only 5 tokens are allowed, so that ties within float16's rounding are unlikely."""
    allowed = {"allowed_tokens": (120, 121, 122, 123, 124), "max_new_tokens": 4}
    prompt = start_prompt(half.spec)
    requests = [
        (0, prompt, allowed | {"no_repeat_ngram_size": 1}),
        (1, prompt, allowed | {"temperature": 5.0, "seed": 3}),
        (2, prompt, allowed | {"suppressed": ((120,), (121, 121), (122, 122))}),
    ]
    graphs = half.runner
    ours = half.run(*make_jobs(half, requests))
    half.use(ModelRunner(half.model, half.kv_cache))
    theirs = half.run(*make_jobs(half, requests))
    half.use(graphs)
    assert ours == theirs


def test_a_step_is_one_graph_with_one_copy_each_way_and_no_new_memory(half):
    batch = ScheduledBatch(rows=[plain_row(7, 0, slot, slot, 9) for slot in range(3)])

    def step():
        half.runner.launch(batch)()

    step()
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as trace:
        step()
    names = [event.name for event in trace.events()]
    assert names.count("cudaGraphLaunch") == 1
    assert not [name for name in names if "LaunchKernel" in name]
    assert sum("Memcpy HtoD (Pinned" in name for name in names) == 1
    assert sum("Memcpy DtoH" in name for name in names) == 1
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


def test_an_encoder_pass_is_one_graph(half, windows):
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as trace:
        half.encode_batch([EncoderInput(media) for media in windows], range(4))
        half.runtime.synchronize()
    names = [event.name for event in trace.events()]
    assert names.count("cudaGraphLaunch") == 1
    assert not [name for name in names if "LaunchKernel" in name]


def test_the_cached_tail_gives_what_it_gives_on_a_cpu(tmp_path):
    folder, slots = whisper_toy(tmp_path), []
    for device in ("cpu", "cuda"):
        rig = Rig(folder, device=device, precision="float16", cached_tail=True)
        if device == "cuda":
            rig.encoder_runner.use_graphs(CudaCapture(), batch_sizes=(1,))
        rig.encode(random_media(rig.spec, 0, seconds=7), 1)  # With its margin, just a bucket.
        slots.append(rig.kv_cache.cross_kv[:, :, 1].cpu())
    assert rig.encoder_runner.mode == "cuda-graphs"
    torch.testing.assert_close(*slots, atol=0.05, rtol=0)


def test_words_align_on_the_device(half):
    if not half.spec.alignment_heads:
        pytest.skip("only speech is aligned")
    job = align_job(half.spec, half.lease(0, [0]), start_prompt(half.spec), range(100, 190), 250)
    half.run(job)
    frames, probabilities = align(job.chunks)
    assert len(frames) == len(probabilities) + 1 == 91
    assert frames == sorted(frames) and frames[0] == 0 < frames[-1] < 250
    assert all(0 < probability < 1 for probability in probabilities)
