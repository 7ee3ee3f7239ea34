import pytest
import torch

from cache_daemon.memory import plan_memory
from model_runtime.checkpoint import open_checkpoint
from model_runtime.config import ReplicaConfig, StartupError
from model_runtime.devices import Runtime
from model_runtime.machine import unused_in_container


def plan(free, device="cpu", **config):
    spec = open_checkpoint("openai/whisper-tiny", weights=False).spec
    runtime = Runtime(torch.device(device), "float16")
    return plan_memory(ReplicaConfig("tiny", "", **config), spec, runtime, int(free))


def test_slots_follow_the_free_memory_up_to_what_is_useful():
    plans = [plan(free) for free in (0.75e9, 0.85e9, 64e9)]
    counts = [one.layout.cross_slots for one in plans]
    assert 0 < counts[0] < counts[1] < counts[2] == 16
    assert all(one.layout.total_bytes + one.reserved <= one.free for one in plans)
    assert plan(64e9, "cuda").layout.cross_slots == 128


def test_a_replica_plans_with_its_own_bytes_and_never_with_more_than_is_free():
    assert plan(6e9, memory_bytes=3 * 10**9).free == 3e9
    assert plan(2e9, memory_bytes=3 * 10**9).free == 2e9


def test_the_plan_is_told_in_one_line():
    assert (
        plan(8e9, slots=3, self_slots=7)
        .describe()
        .startswith("3 cross slots of 9.2 MB and 7 self slots of 2.8 MB make a pool of 70.9 MB")
    )


@pytest.mark.parametrize(("free", "config"), [(1e8, {}), (8e9, {"slots": 5000})])
def test_too_little_memory_is_named(free, config):
    with pytest.raises(StartupError, match=r"^too little memory for tiny: .* is free; .*$"):
        plan(free, **config)


def test_what_a_container_already_uses_is_not_free(tmp_path):
    (tmp_path / "memory.max").write_text("2000\n")
    (tmp_path / "memory.current").write_text("1500\n")
    (tmp_path / "memory.stat").write_text("anon 1200\ninactive_file 300\n")
    assert unused_in_container(tmp_path) == 800
    (tmp_path / "memory.max").write_text("max\n")
    assert unused_in_container(tmp_path) > 1 << 60
