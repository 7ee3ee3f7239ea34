"""Which backend is chosen, and what happens when it cannot be used."""

import contextlib
import dataclasses
import logging
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import pytest
import torch

from model_runtime.config import KernelsChoice, ReplicaConfig, StartupError
from model_runtime.devices import CPU_FEATURES, choose_runtime, cpu_backends
from model_runtime.kernels import native
from model_runtime.kernels.backends import BACKENDS, choose_backend

AVX2 = "avx2 fma3 f16c"
SKYLAKE = f"{AVX2} avx512_f avx512_bw avx512_dq avx512_vl"
needs_kernels = pytest.mark.skipif(not cpu_backends(), reason="no kernels for this processor")


def runtime(**config):
    return choose_runtime(ReplicaConfig("name", "source", device="cpu", **config))


@pytest.fixture
def processor(monkeypatch):
    def pretend(features):
        has = dict.fromkeys(features.split(), True)
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: has)

    return pretend


@pytest.mark.parametrize(
    ("features", "precision", "backends"),
    [
        ("sse2", "float32", ""),
        ("neon", "float32", ""),
        ("neon dot", "int8", "neon"),
        (SKYLAKE, "int8", "avx2"),
        (f"{AVX2} avx_vnni", "int8", "avx_vnni avx2"),
        (f"{SKYLAKE} avx512_vnni", "int8", "avx512_vnni avx2"),
        (f"{SKYLAKE} avx512_vnni amx_tile amx_int8", "int8", "amx avx512_vnni avx2"),
    ],
)
def test_the_fastest_kernels_of_the_processor_come_first(processor, features, precision, backends):
    processor(features)
    assert (runtime().precision, runtime().backends) == (precision, [*backends.split(), "torch"])


def test_the_setting_chooses_among_what_the_processor_has(processor):
    processor(f"{SKYLAKE} avx512_vnni")
    assert runtime(kernels="avx2").backends == ["avx2", "torch"]
    with pytest.raises(StartupError, match=r"amx: .* only auto, avx512_vnni, avx2, torch"):
        runtime(kernels="amx")
    assert set(get_args(KernelsChoice)) == {"auto", *CPU_FEATURES, "torch"}


def test_torch_knows_the_features_by_these_names():
    known = torch.cpu.get_capabilities()
    names = [name for name in CPU_FEATURES if (name == "neon") == ("neon" in known)]
    assert all(feature in known for name in names for feature in CPU_FEATURES[name])


def _without_bias(backend):
    return {"int8_linear": lambda weight, bias: backend.int8_linear(weight, 0 * bias)}


def _without_the_last_keys(backend):
    attend = backend.window_attention
    return {"window_attention": lambda q, k, v, tail: attend(q, k[:, :128], v[:, :128], tail)}


def _always_the_first_slot(backend):
    attend = backend.attend
    return {"attend": lambda q, kv, layer, slots, *rest: attend(q, kv, layer, 0 * slots, *rest)}


def _storing_nothing(backend):
    return {"store": lambda *_: None}


@needs_kernels
@pytest.mark.parametrize(
    "fault",
    [_without_bias, _without_the_last_keys, _always_the_first_slot, _storing_nothing],
)
def test_wrong_kernels_give_way_to_the_next_with_a_warning(fault, monkeypatch, caplog):
    name = cpu_backends()[-1]
    sound = choose_backend(runtime(kernels=name), 64)
    assert (sound.name, sound.warnings) == (name, ())
    monkeypatch.setitem(BACKENDS, name, lambda *_: dataclasses.replace(sound, **fault(sound)))
    with caplog.at_level(logging.INFO):
        chosen = choose_backend(runtime(kernels=name), 64)
    (warning,) = chosen.warnings
    assert chosen.name == "torch" and f"{name} kernels are off" in warning
    assert "self-test" in warning and warning in caplog.text
    assert "Using the torch kernels" in caplog.text


@needs_kernels
def test_threads_that_start_together_load_the_kernels_in_turn(monkeypatch):
    load, both = native.load, threading.Barrier(2)

    def load_alone(isa):
        with contextlib.suppress(threading.BrokenBarrierError):
            both.wait(timeout=0.3)
            pytest.fail("both threads would register the operators")
        return load(isa)

    monkeypatch.setattr(native, "load", load_alone)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(BACKENDS[cpu_backends()[-1]], [runtime()] * 2, [64] * 2))


CHOOSE = """
import torch
from model_runtime.devices import Runtime
from model_runtime.kernels.backends import choose_backend
backend = choose_backend(Runtime(torch.device("cpu"), "int8"), head_dim=64)
print(backend.name, *backend.warnings)
"""


@needs_kernels
def test_kernels_that_are_already_built_need_no_compiler():
    choose_backend(runtime(), 64)
    environment = os.environ | {"CXX": "no-such-compiler"}
    chosen = subprocess.check_output([sys.executable, "-c", CHOOSE], env=environment, text=True)
    assert chosen.strip() == cpu_backends()[0]
