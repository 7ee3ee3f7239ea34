import os
from collections import Counter
from dataclasses import replace

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from model_runtime.config import ReplicaConfig
from model_runtime.machine import usable_cores
from slotstream.launcher.plan import MemoryBudgets, PlacementPlan, choose_nodes, place_on, spread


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


def places(replicas, cores=8, node="node"):
    return [place_on(replica, replicas, node, "host", cores) for replica in replicas]


def test_models_that_start_together_split_what_is_free():
    budgets = MemoryBudgets()
    assert [budgets.of(place, 6) for place in places(spread(models(1, 1), 1))] == [3, 3]


def test_a_later_start_gets_the_same_bytes_although_its_neighbour_has_allocated():
    budgets, (first, second) = MemoryBudgets(), places(spread(models(1, 1), 1))
    assert [budgets.of(first, 6), budgets.of(second, 4), budgets.of(first, 3)] == [3, 3, 3]


def test_each_card_and_each_node_has_a_budget_of_its_own():
    budgets, replicas = MemoryBudgets(), spread(models(2, 1, device="cuda"), 2)
    assert list(map(budgets.of, places(replicas), [80, 24, 80])) == [40, 24, 40]
    assert budgets.of(places(replicas, node="other")[0], 16) == 8


def test_cpu_replicas_split_the_memory_and_those_of_one_model_the_cores():
    replicas = spread(models(2, 2, device="cpu"), 1)
    assert {(place.config.threads, place.sharers) for place in places(replicas)} == {(4, 4)}
    assert places(replicas, cores=1)[0].config.threads == 1


def test_a_model_that_is_only_loadable_takes_no_cores_from_a_loaded_one():
    first, *others = spread(models(1, 4, device="cpu"), 1)
    replicas = [first, *(replace(each, preload=False) for each in others)]
    assert [place.config.threads for place in places(replicas)] == [8, 2, 2, 2, 2]


def test_threads_that_were_asked_for_are_kept():
    assert places(spread(models(2, device="cpu", threads=3), 1), 64)[0].config.threads == 3


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 12),
        ({"cpu.max": "max 100000"}, 12),
        ({"cpu.max": "450000 100000"}, 4),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 12),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
    ],
)
def test_cores_are_limited_by_taskset_and_a_containers_quota(files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32 if logical else 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == cores


@pytest.mark.parametrize(
    ("counts", "devices", "room", "nodes"),
    [
        ((2,), 2, {"large": 8, "small": 1}, ["large", "small"]),
        ((1, 1), 2, {"large": 8, "small": 1}, ["large", "small"]),
        ((4,), 2, {"large": 2, "small": 1, "full": 0}, ["large", "small", "large", None]),
    ],
)
def test_replicas_go_to_different_nodes_however_unequal(counts, devices, room, nodes):
    assert choose_nodes(PlacementPlan(spread(models(*counts), devices), {}), room) == nodes
