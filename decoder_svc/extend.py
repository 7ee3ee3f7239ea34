"""Many tokens of one sequence at once, uncaptured: long prompts, and word alignment."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from decoder_svc.step import Decoder


def extend(
    decoder: Decoder,
    tokens: Sequence[int],
    start: int,
    self_slot: int,
    cross_slot: int,
    watch: Callable[[int, Tensor, Tensor], None] | None = None,
) -> Tensor:
    """Computes the positions from `start` on, and returns their hidden states.

    `watch` sees each layer's cross-attention queries and keys, as [heads, positions, head_dim].
    """
    pool, end = decoder.pool, start + len(tokens)
    ids = torch.tensor(tokens, device=pool.selves.device)
    at = torch.arange(end, device=ids.device)
    visible = at <= at[start:, None]

    def attend(queries: Tensor, slot: Tensor, mask: Tensor | None) -> Tensor:
        keys, values = slot[:, None].to(queries.dtype)
        attended = F.scaled_dot_product_attention(queries.transpose(0, 1)[None], keys, values, mask)
        return attended[0].transpose(0, 1)

    def attend_self(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        slot = pool.selves[layer, :, self_slot, :, :end]
        slot[:, :, start:] = torch.stack([keys, values]).transpose(1, 2)
        return attend(queries, slot, visible)

    def attend_cross(layer: int, queries: Tensor) -> Tensor:
        if watch:
            watch(layer, queries.transpose(0, 1), pool.cross[layer, 0, cross_slot])
        return attend(queries, pool.cross[layer, :, cross_slot], None)

    decoder.tables.tokens[self_slot, start:end] = ids
    return decoder.model.hidden(ids, at[start:], attend_self, attend_cross)


def fork(decoder: Decoder, source: int, target: int, length: int) -> None:
    """Copies the first positions of a self slot: keys, values and tokens."""
    selves, tokens = decoder.pool.selves, decoder.tables.tokens
    selves[:, :, target, :, :length] = selves[:, :, source, :, :length]
    tokens[target, :length] = tokens[source, :length]
