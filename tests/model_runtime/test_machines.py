"""Machines as people have them. The faults of a GPU are staged, with torch's own messages."""

import ctypes
import os
import pickle
import subprocess
import sys
from functools import partial

import pytest
import torch

from cache_daemon import kv_cache
from model_runtime import devices
from model_runtime.config import InvalidInput, ReplicaConfig, StartupError
from slotstream.launcher import preflight

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040).\nPlease update"
OLD_CARD = "CUDA error: no kernel image is available for execution on the device\nFor debugging"


def fail(message, *_, **__):
    raise RuntimeError(message)


@pytest.fixture(params=[OLD_DRIVER, OLD_CARD], ids=["old driver", "old card"])
def reason(request, monkeypatch):
    old_card, refuse = request.param == OLD_CARD, partial(fail, request.param)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(ctypes, "CDLL", lambda _: None)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: old_card)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", (lambda: None) if old_card else refuse)
    monkeypatch.setattr(torch, "ones", refuse)
    forget = getattr(getattr(devices, "probe_cuda", None), "cache_clear", lambda: None)
    forget()
    yield request.param.splitlines()[0]
    forget()


def test_a_gpu_that_cannot_run_is_refused_with_torchs_reason(reason):
    with pytest.raises(StartupError) as raised:
        devices.choose_runtime(ReplicaConfig("m", "m", device="cuda"))
    assert reason in str(raised.value)


def test_under_auto_it_means_the_cpu_and_a_warning(reason, caplog):
    assert not devices.choose_runtime(ReplicaConfig("m", "m")).is_cuda
    assert preflight.local_gpus("auto", devices.probe_cuda) == 0
    assert "Running on the CPU" in caplog.text and reason in caplog.text


def test_a_system_without_cuda_ipc_is_told_what_works(monkeypatch):
    monkeypatch.setattr(kv_cache, "reduce_tensor", partial(fail, "operation not supported"))
    shared = object.__new__(kv_cache.SharedKVCache)
    shared._openers, shared.kv_cache = [], kv_cache.KVCache(torch.zeros(1), torch.zeros(1))
    with pytest.raises(InvalidInput, match=r"not supported.*lacks CUDA IPC.*--device cpu"):
        shared.export()
    handle = pickle.dumps([partial(torch.tensor([1]).reshape, 2)])
    with pytest.raises(StartupError, match=r"lacks CUDA IPC.*--executor thread"):
        kv_cache.map_kv_cache(handle, "another epoch")


@pytest.mark.skipif(not devices.cpu_backends(), reason="there are no kernels for this processor")
def test_the_kernels_build_for_a_user_whose_home_cannot_be_written(tmp_path):
    script = (
        "import torch; from model_runtime.devices import Runtime;"
        "from model_runtime.kernels.backends import choose_backend;"
        "print(choose_backend(Runtime(torch.device('cpu'), 'int8'), 64).name)"
    )
    variables = {"HOME": "/dev/null", "XDG_CACHE_HOME": "", "TMPDIR": str(tmp_path)}
    command = [sys.executable, "-c", script]
    run = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert run.stdout.strip() == devices.cpu_backends()[0], run.stderr
    assert "set XDG_CACHE_HOME" in run.stderr
    [folder] = tmp_path.glob("slotstream_cache_*")
    assert not folder.stat().st_mode & 0o077
