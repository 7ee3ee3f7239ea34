"""Finds each row's best tokens, and samples among them."""

import torch
from torch import Tensor

from decoder_svc.layers import VOCAB_BLOCK
from decoder_svc.rows import Row
from model_runtime.config import CANDIDATES

_WORD = 0xFFFFFFFF


def best_tokens(scores: Tensor) -> tuple[Tensor, Tensor]:
    """The scores and tokens of `scores.topk(CANDIDATES)`, in a fraction of its time."""
    blocks = scores.unflatten(1, (-1, VOCAB_BLOCK))
    # The best tokens lie in the blocks with the best maxima.
    count = min(CANDIDATES, blocks.shape[1])
    chosen = blocks.amax(dim=2).topk(count, sorted=False).indices
    within = torch.arange(VOCAB_BLOCK, device=scores.device)
    tokens = (chosen[:, :, None] * VOCAB_BLOCK + within).flatten(1)
    best, places = scores.gather(1, tokens).topk(CANDIDATES)
    return best, tokens.gather(1, places)


def choose(scores: Tensor, tokens: Tensor, row: Row[Tensor]) -> Tensor:
    """The place of each row's next token among its best ones. [rows, 1]"""
    rank = torch.arange(CANDIDATES, device=scores.device)
    scaled = (scores - scores[:, :1]) / row.temperature.clamp(min=1e-5)
    scaled = torch.where(rank < row.top_k, scaled, -torch.inf)
    probabilities = scaled.softmax(dim=1)
    ahead = torch.where(rank < rank[:, None], probabilities[:, None], 0).sum(dim=2)
    scaled = torch.where(ahead < row.top_p, scaled, -torch.inf)
    # The largest of the scores plus Gumbel noise is a sample from their softmax.
    noisy = scaled - (-_uniform(row.seed, row.position, tokens).log()).log()
    return torch.where(row.temperature > 0, noisy.argmax(dim=1, keepdim=True), 0)


def _uniform(seed: Tensor, position: Tensor, token: Tensor) -> Tensor:
    """Noise in (0, 1) that depends on nothing else, so not on the batch either."""
    bits = _mix(_mix(_mix(seed) ^ position) ^ token)
    return ((bits >> 9).float() + 0.5) / (1 << 23)


def _mix(x: Tensor) -> Tensor:
    """A hash of 32 bits. Its factors are small enough that int64 never overflows."""
    x = ((x ^ (x >> 16)) * 0x21F0AAAD + 1) & _WORD
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _WORD
    return x ^ (x >> 15)
