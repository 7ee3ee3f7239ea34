"""The step on the `meta` device, under guards that refuse what a CUDA graph could not hold."""

import dataclasses

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cache_daemon.kv_cache import KVCache, KVCacheLayout
from decoder_svc import step as step_module
from decoder_svc.models import load_decoder
from decoder_svc.rows import OUTPUT_WIDTH, Row
from decoder_svc.sampling.logits_processors import LogitsProcessorState
from encoder_svc.models import load_encoder
from model_runtime.devices import Runtime
from model_runtime.kernels.backends import REFERENCE
from tests.support.attention import triton_backend

pytestmark = pytest.mark.cuda_check

META = torch.device("meta")
aten = torch.ops.aten


class NotCapturable(Exception):
    pass


class DeviceGuard(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (aten._local_scalar_dense.default, aten.nonzero.default, aten.equal.default):
            raise NotCapturable(f"{func} waits for the device")
        if (kwargs or {}).get("device", META) not in (META, None):
            raise NotCapturable(f"{func} makes a CPU tensor")
        if func in (aten.index.Tensor, aten.index_put_.default) and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        ):
            raise NotCapturable("a boolean index waits for the device")
        if any(isinstance(x, torch.Tensor) and not x.is_meta for x in tree_leaves((args, kwargs))):
            raise NotCapturable(f"{func} reads a CPU tensor")
        return func(*args, **(kwargs or {}))


class HostGuard(TorchFunctionMode):
    """Sees what is turned into a tensor before any operator runs."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor):
            raise NotCapturable("a host constant is copied to the device")
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(isinstance(index, list) for index in indices):
                raise NotCapturable("a list index is copied to the device")
        return func(*args, **(kwargs or {}))


@pytest.fixture(scope="module")
def state(toy):
    model = load_decoder(toy.checkpoint, Runtime(META, "float16"))
    kv_cache = KVCache.allocate(KVCacheLayout.of(toy.spec, Runtime(META, "float16"), 4, 8), META)
    return step_module.StepState(
        model, kv_cache, LogitsProcessorState.create(toy.spec, 9, META), triton_backend()
    )


def guarded_step(state, rows):
    inputs = torch.empty((len(Row._fields), rows), dtype=torch.int64, device=META)
    with HostGuard(), DeviceGuard():
        return step_module.step(state, inputs)


@pytest.mark.parametrize("rows", [1, 12])
@pytest.mark.parametrize("fallback", [False, True])
def test_the_step_never_waits_for_the_host_or_touches_its_memory(state, rows, fallback):
    state = dataclasses.replace(state, backend=REFERENCE) if fallback else state
    output = guarded_step(state, rows)
    assert (output.shape, output.dtype, output.device) == (
        (rows, OUTPUT_WIDTH),
        torch.float32,
        META,
    )


def test_nor_does_the_encoder(toy, state):
    config = dataclasses.replace(toy.config, cached_tail=True)
    encoder = load_encoder(config, toy.checkpoint, state.model.runtime, state.kv_cache)
    media = torch.empty((2, encoder.buckets[0]), dtype=torch.uint8, device=META)
    sizes, slots = torch.empty((2, 2), dtype=torch.int64, device=META)
    with HostGuard(), DeviceGuard():
        encoded = encoder.forward(media, sizes)
        encoder.write(encoded, slots)
    assert encoded.hidden_states.is_meta


FAULTS = {
    "item": lambda scores: scores.max().item(),
    "branch": lambda scores: 1 if scores.sum() > 0 else 0,
    "cpu": lambda scores: scores.cpu(),
    "arange": lambda scores: torch.arange(4),
    "mask": lambda scores: scores.__setitem__(scores > 0, scores[0, 0]),
    "list": lambda scores: scores[:, [1, 2]],
    "constant": lambda scores: torch.tensor([1.0], device=scores.device),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_guards_catch_a_planted_fault(state, fault, monkeypatch):
    best_tokens = step_module.best_tokens

    def faulty(scores):
        FAULTS[fault](scores)
        return best_tokens(scores)

    monkeypatch.setattr(step_module, "best_tokens", faulty)
    with pytest.raises(NotCapturable):
        guarded_step(state, rows=2)
