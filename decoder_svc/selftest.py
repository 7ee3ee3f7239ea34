"""Checks, at start and on the user's own device, kernels, compiled steps and graphs."""

import torch

from decoder_svc.graphs import GraphRunner
from decoder_svc.rows import PENDING, SamplerOutput, plain_row
from decoder_svc.step import StepState
from model_runtime.kernels.backends import REFERENCE, Backend
from model_runtime.kernels.plain import to_cache
from model_runtime.kernels.selftest import SelfTestError

_TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
# Fused kernels round less often than separate ones, and the difference grows with the layers.
_STEP_TOLERANCE_FACTOR = 10
_LENGTH = 16  # positions of each self slot that steps are checked on


def check_attention(backend: Backend, like: StepState) -> None:
    """Compares a kernel with the reference, on small pools of this model's shapes."""
    self_kv, cross = like.kv_cache.self_kv, like.kv_cache.cross_kv
    device, length = self_kv.device, self_kv.shape[4]
    random = torch.Generator(device).manual_seed(0)

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=random, device=device).to(self_kv.dtype)

    slots = torch.tensor([2, 0, 1], device=device)
    positions = torch.tensor([0, length // 3, length - 1], device=device)
    queries, keys, values = noise(3, 3, self_kv.shape[3], self_kv.shape[5]).unbind(1)
    windows, dirty = noise(1, 2, 3, *cross.shape[3:]), noise(1, 2, 3, *self_kv.shape[3:])
    lengths = torch.tensor([1, windows.shape[4], windows.shape[4] // 2], device=device)
    windows[:, :, 1, :, windows.shape[4] // 2 :] = torch.nan
    dirty[:, :, 2] = dirty[:, :, 0, :, length // 3 :] = torch.nan

    def run(backend: Backend) -> torch.Tensor:
        kv_cache = dirty.clone()
        backend.store(keys, values, kv_cache, 0, slots, positions)
        own = backend.attend(queries, kv_cache, 0, slots, positions + 1, False)
        return torch.cat([own, backend.attend(queries, windows, 0, slots, lengths, True)]).float()

    error = (run(backend) - run(REFERENCE)).abs().max().item()
    if not error <= _TOLERANCE[self_kv.dtype]:
        raise SelfTestError(f"it differs from the reference by {error:.3g}")


def check_steps(ours: GraphRunner, eager: GraphRunner, state: StepState, counts: list[int]) -> None:
    """Compares two ways to run a step, on rows that differ from those that were captured.

    It touches only the scratch slots, which it fills so that a row's slots and length all matter.
    """
    kv_cache, spec = state.kv_cache, state.model.spec
    tolerance = _STEP_TOLERANCE_FACTOR * _TOLERANCE[state.model.runtime.dtype]
    _fill(kv_cache.cross_kv[:, :, kv_cache.scratch_cross :], spec.decoder.head_dim)
    for count in counts:
        _fill(
            kv_cache.self_kv[:, :, kv_cache.scratch_self :, :, : _LENGTH + 1], spec.decoder.head_dim
        )
        rows = []
        for i in range(count):
            # Rows that meet in one place must be equal. Position 0 is the spare rows'.
            position, slot = 1 + (i // 2 + count) % _LENGTH, (i + 1) % 2
            token = (101 * position + 37 * slot + count) % spec.vocab_size
            token = PENDING if position % 4 == 1 else token
            cross_slot = kv_cache.scratch_cross + (slot + i // 2) % 2
            length = max(spec.max_source_positions // (1 + (i // 2 + slot) % 4), 1)
            row = plain_row(token, position, kv_cache.scratch_self + slot, cross_slot, length)
            rows.append(row._replace(in_beam=1))  # For its best tokens.
        outputs = []
        for way in (ours, eager):
            state.processors.sampled[kv_cache.scratch_self :] = count % spec.vocab_size
            outputs.append(way.launch(rows)())
        error = torch.tensor(list(map(_difference, *outputs))).max().item()
        if not error <= tolerance:
            raise SelfTestError(f"with {count} rows it differs from the eager step by {error:.3g}")


def _fill(slots: torch.Tensor, head_dim: int) -> None:
    """Gives each slot a slope along its positions. Attention would average plain noise away."""
    random = torch.Generator().manual_seed(0)
    ends = torch.randn((2, *slots.shape[:4], 1, head_dim), generator=random) / 2
    along = torch.linspace(0, 1, slots.shape[4], device=slots.device)[:, None]
    for layer, first, last in zip(slots, *ends.to(slots.device), strict=True):
        layer.copy_(to_cache(first.lerp(last, along), layer.dtype))


def _difference(ours: SamplerOutput, theirs: SamplerOutput) -> float:
    """The largest error in a token's log-probability. Near ties may come in either order."""
    known, lowest = dict(theirs.best), theirs.best[-1][1]
    ranked = [(one[1], other[1]) for one, other in zip(ours.best, theirs.best, strict=True)]
    # The rows are greedy. `logprob` is among fewer tokens than `best`, so it has its own pair.
    best = [(ours.token, ours.best[0][1]), *ours.best]
    by_token = [(logprob, known.get(token, lowest)) for token, logprob in best]
    pairs = [(ours.logprob, theirs.logprob), *ranked, *by_token]
    return torch.tensor(pairs).diff().abs().max().item()
