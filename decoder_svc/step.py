"""One token for every row: the same function for both families, any batch, the CPU and the GPU.

It never waits on the host, and what differs between requests is in its input tensor. So it is
compiled once and, on CUDA, captured once for each bucket.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from cache_daemon.pool import Pool
from decoder_svc.attention import Attention
from decoder_svc.model import DecoderModel
from decoder_svc.rows import BEST, INTEGER_FIELDS, Row
from decoder_svc.rules import apply_rules
from decoder_svc.sampling import best_tokens, choose
from decoder_svc.tables import Tables


@dataclass(frozen=True)
class Decoder:
    """All that a step reads and writes, besides its input."""

    model: DecoderModel
    pool: Pool
    tables: Tables
    attention: Attention


def step(decoder: Decoder, inputs: Tensor) -> Tensor:
    """int64 [fields of Row, rows] -> float32 [rows, OUTPUT_WIDTH]. See `write_rows`."""
    model, pool, attention = decoder.model, decoder.pool, decoder.attention
    fractions = inputs[INTEGER_FIELDS:].view(torch.float64).float()
    row = Row(*inputs[:INTEGER_FIELDS].unbind(), *fractions.unbind())

    def attend_self(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        # All rows store before any attends, so one step can take several tokens of a prompt.
        attention.store(keys, values, pool.selves, layer, row.self_slot, row.position)
        return attention.attend(queries, pool.selves, layer, row.self_slot, row.position)

    def attend_cross(layer: int, queries: Tensor) -> Tensor:
        return attention.attend(queries, pool.cross, layer, row.cross_slot, None)

    decoder.tables.tokens[row.self_slot, row.position] = row.token
    logits = model.logits(model.hidden(row.token, row.position, attend_self, attend_cross))
    return _next_tokens(decoder, logits, Row(*[field[:, None] for field in row]))


def _next_tokens(decoder: Decoder, logits: Tensor, row: Row[Tensor]) -> Tensor:
    total = logits.logsumexp(dim=1, keepdim=True)
    probe = (logits.gather(1, row.probe_token) - total).exp()
    # As in transformers, beams apply the rules to log-probabilities, and do not normalise again.
    in_beam = row.in_beam != 0
    origin = torch.where(in_beam, total, 0)
    scores = apply_rules(logits, origin, row, decoder.tables, decoder.model.spec)
    best, tokens = best_tokens(scores)
    left = best[:, :1] + (scores - best[:, :1]).exp().sum(dim=1, keepdim=True).log()
    logprobs = best - torch.where(in_beam, total, left)
    place = choose(best, tokens, row)
    ids = tokens.float()
    chosen = ids.gather(1, place), logprobs.gather(1, place)
    return torch.cat([*chosen, probe, ids[:, :BEST], logprobs[:, :BEST]], dim=1)
