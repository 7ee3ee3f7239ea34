"""One token for every row: the same function for both families, any batch, the CPU and the GPU.

It never waits on the host, and what differs between requests is in its input tensor. So it is
compiled once and, on CUDA, captured once for each bucket.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from cache_daemon.kv_cache import KVCache
from decoder_svc.layers import DecoderModel
from decoder_svc.rows import BEST, INTEGER_FIELDS, Row
from decoder_svc.sampling.logits_processors import LogitsProcessorState, process_logits
from decoder_svc.sampling.sampler import best_tokens, choose
from model_runtime.kernels.backends import Attention


@dataclass(frozen=True)
class StepState:
    """All that a step reads and writes, besides its input."""

    model: DecoderModel
    kv_cache: KVCache
    processors: LogitsProcessorState
    attention: Attention


def step(decoder: StepState, inputs: Tensor) -> Tensor:
    """int64 [fields of Row, rows] -> float32 [rows, OUTPUT_WIDTH]. See `write_rows`."""
    model, kv_cache, attention = decoder.model, decoder.kv_cache, decoder.attention
    fractions = inputs[INTEGER_FIELDS:].view(torch.float64).float()
    row = Row(*inputs[:INTEGER_FIELDS].unbind(), *fractions.unbind())

    def attend_self(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        # All rows store before any attends, so one step can take several tokens of a prompt.
        attention.store(keys, values, kv_cache.self_kv, layer, row.self_slot, row.position)
        return attention.attend(queries, kv_cache.self_kv, layer, row.self_slot, row.position)

    def attend_cross(layer: int, queries: Tensor) -> Tensor:
        return attention.attend(queries, kv_cache.cross_kv, layer, row.cross_slot, None)

    decoder.processors.tokens[row.self_slot, row.position] = row.token
    logits = model.logits(model.hidden(row.token, row.position, attend_self, attend_cross))
    return _next_tokens(decoder, logits, Row(*[field[:, None] for field in row]))


def _next_tokens(decoder: StepState, logits: Tensor, row: Row[Tensor]) -> Tensor:
    total = logits.logsumexp(dim=1, keepdim=True)
    probe = (logits.gather(1, row.probe_token) - total).exp()
    # As in transformers, beams apply the rules to log-probabilities, and do not normalise again.
    in_beam = row.in_beam != 0
    origin = torch.where(in_beam, total, 0)
    scores = process_logits(logits, origin, row, decoder.processors, decoder.model.spec)
    best, tokens = best_tokens(scores)
    left = best[:, :1] + (scores - best[:, :1]).exp().sum(dim=1, keepdim=True).log()
    logprobs = best - torch.where(in_beam, total, left)
    place = choose(best, tokens, row)
    ids = tokens.float()
    chosen = ids.gather(1, place), logprobs.gather(1, place)
    return torch.cat([*chosen, probe, ids[:, :BEST], logprobs[:, :BEST]], dim=1)


def extend(
    decoder: StepState,
    tokens: Sequence[int],
    start: int,
    self_slot: int,
    cross_slot: int,
    watch: Callable[[int, Tensor, Tensor], None] | None = None,
) -> Tensor:
    """Computes the positions from `start` on, and returns their hidden states.

    `watch` sees each layer's cross-attention queries and keys, as [heads, positions, head_dim].
    """
    kv_cache, end = decoder.kv_cache, start + len(tokens)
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
        if watch:
            watch(layer, queries.transpose(0, 1), kv_cache.cross_kv[layer, 0, cross_slot])
        return attend(queries, kv_cache.cross_kv[layer, :, cross_slot], None)

    decoder.processors.tokens[self_slot, start:end] = ids
    return decoder.model.hidden(ids, at[start:], attend_self, attend_cross)


def fork(decoder: StepState, source: int, target: int, length: int) -> None:
    """Copies the first positions of a self slot: keys, values and tokens."""
    self_kv, tokens = decoder.kv_cache.self_kv, decoder.processors.tokens
    self_kv[:, :, target, :, :length] = self_kv[:, :, source, :, :length]
    tokens[target, :length] = tokens[source, :length]
