"""The decode step, one token for every row, and `extend`, which prefills one chunk of a prompt.

The step is the same function for every family, batch and device. It never waits on the host, and
what differs between requests is in its input tensor. So it is compiled once and, on CUDA, captured
once for each bucket.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from cache_daemon.kv_cache import KVCache
from decoder_svc.layers import DecoderModel
from decoder_svc.rows import BEST, INTEGER_FIELDS, PENDING, PrefillChunk, Row
from decoder_svc.sampling.logits_processors import LogitsProcessorState, process_logits
from decoder_svc.sampling.sampler import best_tokens, choose
from model_runtime.kernels.backends import Backend
from model_runtime.kernels.plain import from_cache


@dataclass(frozen=True)
class StepState:
    """The model, KV cache, logits-processor state and attention backend of a step."""

    model: DecoderModel
    kv_cache: KVCache
    processors: LogitsProcessorState
    backend: Backend


def step(state: StepState, inputs: Tensor) -> Tensor:
    """int64 [fields of Row, rows] -> float32 [rows, OUTPUT_WIDTH]. See `write_rows`."""
    model, kv_cache, backend = state.model, state.kv_cache, state.backend
    fractions = inputs[INTEGER_FIELDS:].view(torch.float64).float()
    row = Row(*inputs[:INTEGER_FIELDS].unbind(), *fractions.unbind())
    self_kv, cross_kv, self_length = kv_cache.self_kv, kv_cache.cross_kv, row.position + 1

    def attend_self(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        # All rows store before any attends, so one step can take several tokens of a prompt.
        backend.store(keys, values, self_kv, layer, row.self_slot, row.position)
        # Self slots are short and mostly empty: merging parts would cost more than it saves.
        return backend.attend(queries, self_kv, layer, row.self_slot, self_length, False)

    def attend_cross(layer: int, queries: Tensor) -> Tensor:
        return backend.attend(queries, cross_kv, layer, row.cross_slot, row.cross_length, True)

    sampled = state.processors.sampled
    before = sampled[row.self_slot, (row.position - 1).clamp(min=0)]
    tokens = torch.where(row.token == PENDING, before, row.token)
    state.processors.tokens[row.self_slot, row.position] = tokens
    logits = model.compute_logits(model.forward(tokens, row.position, attend_self, attend_cross))
    outputs = _next_tokens(state, logits, Row(*[field[:, None] for field in row]))
    # A row that overflowed may choose a token beyond the vocabulary.
    sampled[row.self_slot, row.position] = outputs[:, 0].long().clamp(0, model.spec.vocab_size - 1)
    return outputs


def _next_tokens(state: StepState, logits: Tensor, row: Row[Tensor]) -> Tensor:
    total = logits.logsumexp(dim=1, keepdim=True)
    probe = (logits.gather(1, row.probe_token) - total).exp()
    # As in transformers, beams process log-probabilities, and do not normalise them again.
    in_beam = row.in_beam != 0
    origin = torch.where(in_beam, total, 0)
    scores = process_logits(logits, origin, row, state.processors, state.model.spec)
    best, tokens = best_tokens(scores)
    left = best[:, :1] + (scores - best[:, :1]).exp().sum(dim=1, keepdim=True).log()
    logprobs = best - torch.where(in_beam, total, left)
    place = choose(best, tokens, row)
    ids = tokens.float()
    chosen = ids.gather(1, place), (best - left).gather(1, place)
    return torch.cat([*chosen, probe, ids[:, :BEST], logprobs[:, :BEST]], dim=1)


def extend(
    state: StepState,
    chunk: PrefillChunk,
    watch: Callable[[int, Tensor, Tensor], None] | None = None,
) -> Tensor:
    """Runs one chunk of a sequence, uncaptured, and returns its hidden states.

    `watch` sees each layer's cross-attention queries and keys, as [heads, positions, head_dim].
    """
    tokens, start, self_slot, cross_slot, cross_length = chunk
    kv_cache, end = state.kv_cache, start + len(tokens)
    ids = torch.tensor(tokens, device=kv_cache.self_kv.device)
    at = torch.arange(end, device=ids.device)
    visible = at <= at[start:, None]

    def attend(queries: Tensor, slot: Tensor, mask: Tensor | None) -> Tensor:
        keys, values = slot[:, None].to(queries.dtype)
        attended = F.scaled_dot_product_attention(queries.transpose(0, 1)[None], keys, values, mask)
        return attended[0].transpose(0, 1)

    def attend_self(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        slot = kv_cache.self_kv[layer, :, self_slot, :, :end]
        slot[:, :, start:] = torch.stack([keys, values]).transpose(1, 2)
        return attend(queries, slot, visible)

    def attend_cross(layer: int, queries: Tensor) -> Tensor:
        slot = from_cache(kv_cache.cross_kv[layer, :, cross_slot, :, :cross_length], queries.dtype)
        if watch:
            watch(layer, queries.transpose(0, 1), slot[0])
        return attend(queries, slot, None)

    state.processors.tokens[self_slot, start:end] = ids
    return state.model.forward(ids, at[start:], attend_self, attend_cross)


def fork(state: StepState, source: int, target: int, length: int) -> None:
    """Copies the first positions of a self slot: keys, values and tokens."""
    self_kv, tokens = state.kv_cache.self_kv, state.processors.tokens
    self_kv[:, :, target, :, :length] = self_kv[:, :, source, :, :length]
    tokens[target, :length] = tokens[source, :length]
