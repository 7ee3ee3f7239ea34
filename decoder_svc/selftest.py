"""Checks, at start and on the user's own device, the parts that a CPU cannot fully prove."""

import torch

from decoder_svc.graphs import GraphRunner
from decoder_svc.rows import plain_row
from decoder_svc.step import StepState
from model_runtime.kernels.backends import REFERENCE, Backend

_TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
# Fused kernels round less often than separate ones, and the difference grows with the layers.
_STEP_TOLERANCE_FACTOR = 10
_LENGTH = 16  # of the sequence that steps are checked on


class SelfTestError(Exception):
    pass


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


def check_steps(
    buckets: GraphRunner, eager: GraphRunner, state: StepState, counts: list[int]
) -> None:
    """Compares two ways to run a step, on rows that differ from those that were captured."""
    kv_cache, spec = state.kv_cache, state.model.spec
    tolerance = _STEP_TOLERANCE_FACTOR * _TOLERANCE[kv_cache.self_kv.dtype]
    for count in counts:
        # All rows share the scratch slot, so those at one position must agree on its token. Spare
        # rows have token 0 at position 0; a single row has none beside it.
        tokens = [
            0 if count > 1 else spec.decoder_start_token_id,
            *range(count, count + _LENGTH - 1),
        ]
        rows = [
            plain_row(
                tokens[at] % spec.vocab_size,
                at,
                kv_cache.scratch_self,
                kv_cache.scratch_cross,
                spec.max_source_positions,
            )
            for at in (i % _LENGTH for i in range(count))
        ]
        rows = [row._replace(in_beam=1) for row in rows]  # For their best tokens.
        logprobs = []
        for way in (buckets, eager):
            way.launch(rows)
            logprobs.append([[value for _, value in outcome.best] for outcome in way.collect()])
        ours, theirs = torch.tensor(logprobs)
        error = (ours - theirs).abs().max().item()
        if not error <= tolerance:
            raise SelfTestError(f"with {count} rows it differs from the eager step by {error:.3g}")
