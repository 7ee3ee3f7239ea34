from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from model_runtime.config import ReplicaConfig
from slotstream.launcher.plan import share_out, spread


def models(*counts, **options):
    return [(ReplicaConfig(f"m{i}", "source", **options), n) for i, n in enumerate(counts)]


@pytest.mark.parametrize(
    ("counts", "devices", "bundles"),
    [
        ((1, 1), 1, [0, 0]),
        ((1, 1), 2, [0, 1]),
        ((2, 1), 2, [0, 1, 0]),
        ((3, 2, 1), 1, [0, 1, 2, 0, 1, 0]),
        ((1, 1), 0, [0, 0]),
    ],
)
def test_models_share_a_device_only_when_none_is_left(counts, devices, bundles):
    assert [replica.bundle for replica in spread(models(*counts), devices)] == bundles


@settings(derandomize=True, max_examples=200)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=5), st.integers(1, 8))
def test_only_a_replica_that_cannot_fit_waits(counts, devices):
    replicas = spread(models(*counts), devices)
    for index, count in enumerate(counts):
        bundles = [replica.bundle for replica in replicas if replica.config.name == f"m{index}"]
        assert len(set(bundles)) == count
        assert sum(bundle < devices for bundle in bundles) == min(count, devices)
    loads = Counter(replica.bundle for replica in replicas)
    assert sorted(loads) == list(range(len(loads))), "a bundle is reserved for nothing"
    present = [loads[bundle] for bundle in range(devices)]
    assert max(present) - min(present) <= 1


def test_models_on_one_card_split_its_memory():
    replicas = spread(models(2, 1, device="cuda"), 2)
    shares = [share_out(replica, replicas, cores=8).memory_share for replica in replicas]
    assert shares == [0.5, 1.0, 0.5]


def test_cpu_replicas_split_the_memory_and_those_of_one_model_the_cores():
    replicas = spread(models(2, 2, device="cpu"), 1)
    configs = [share_out(replica, replicas, cores=8) for replica in replicas]
    assert {(config.threads, config.memory_share) for config in configs} == {(4, 0.25)}
    assert share_out(replicas[0], replicas, cores=1).threads == 1


def test_threads_that_were_asked_for_are_kept():
    replicas = spread(models(2, device="cpu", threads=3), 1)
    assert share_out(replicas[0], replicas, cores=64).threads == 3
