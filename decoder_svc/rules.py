"""The decoding rules, as tensor masks. Each row has its own options; no rule branches on them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from decoder_svc.rows import Row
from decoder_svc.tables import NO_TOKEN, Tables
from model_runtime.limits import MAX_PHRASE_TOKENS
from model_runtime.spec import ModelSpec, Timestamps

_CONTEXT = MAX_PHRASE_TOKENS - 1


def apply_rules(scores: Tensor, row: Row[Tensor], tables: Tables, spec: ModelSpec) -> Tensor:
    """`scores` is [rows, padded_vocab], and the row's fields are [rows, 1]."""
    nowhere = scores.shape[1] - 1  # Beyond the vocabulary, so a harmless place to write to.
    at = torch.arange(spec.max_tokens, device=scores.device)
    history = torch.where(at <= row.position, tables.tokens[row.self_slot[:, 0]], NO_TOKEN)
    back = row.position - at[:_CONTEXT]
    recent = torch.where(back >= 0, history.gather(1, back.clamp(min=0)), NO_TOKEN)  # latest first
    generated = row.position + 1 - row.prompt_length

    seen = torch.where(history == NO_TOKEN, nowhere, history)
    scores = scores.scatter(1, seen, _penalise(scores.gather(1, seen), row.repetition_penalty))
    phrases = tables.phrases[row.bans[:, 0]]
    bans = [
        torch.where(_repeats_ngram(history, recent, row.no_repeat_ngram_size), seen, nowhere),
        torch.where(_completes_phrase(phrases, recent), phrases[:, :, 0], nowhere),
        torch.where(generated == 0, tables.banned_first, nowhere),
        torch.where(generated < row.min_new_tokens, spec.stop_token, nowhere),
    ]
    scores = scores.scatter(1, torch.cat(bans, dim=1), -torch.inf) + tables.banned[row.bans[:, 0]]
    if spec.timestamps:
        text = torch.where(at >= row.prompt_length, history, NO_TOKEN)
        limits = _timestamp_limits(text, recent, generated, spec, spec.timestamps)
        scores = _apply_timestamp_limits(scores, row.timestamps != 0, limits, spec.timestamps)
    return scores


def _penalise(scores: Tensor, penalty: Tensor) -> Tensor:
    return torch.where(scores < 0, scores * penalty, scores / penalty)


def _repeats_ngram(history: Tensor, recent: Tensor, size: Tensor) -> Tensor:
    """The positions whose token would end an n-gram for the second time. [rows, positions]"""
    length = history.shape[1]
    padded = F.pad(history, (_CONTEXT, 0), value=NO_TOKEN - 1)
    repeats = size > 0
    for back in range(1, _CONTEXT + 1):
        before = padded[:, _CONTEXT - back : _CONTEXT - back + length]
        repeats = repeats & ((before == recent[:, back - 1 : back]) | (size <= back))
    return repeats


def _completes_phrase(phrases: Tensor, recent: Tensor) -> Tensor:
    """The phrases of which all but the last token has just been said. [rows, phrases]"""
    before = phrases[:, :, 1:]
    said = ((before == recent[:, None]) | (before == NO_TOKEN)).all(dim=2)
    return said & (phrases[:, :, 0] != NO_TOKEN)


def _timestamp_limits(
    text: Tensor, recent: Tensor, generated: Tensor, spec: ModelSpec, times: Timestamps
) -> tuple[Tensor, Tensor, Tensor]:
    """The lowest other token, and the lowest and highest timestamp, that may come next.

    Text starts with a timestamp. Later ones come in pairs, which end one segment and open the
    next, or singly before the end of the text. They never go back, and no segment is empty.
    """
    after_timestamp = (generated >= 1) & (recent[:, :1] >= times.first)
    opened = after_timestamp & ((generated < 2) | (recent[:, 1:2] >= times.first))
    closed = after_timestamp & ~opened
    latest = text.amax(dim=1, keepdim=True)  # Timestamps are the highest tokens.
    earliest = torch.where(closed, latest, latest + 1).clamp(min=times.first)
    return (
        torch.where(generated == 0, times.first, torch.where(closed, spec.stop_token, 0)),
        torch.where(opened, spec.vocab, earliest),
        torch.where(generated == 0, times.first + times.max_initial, spec.vocab),
    )


def _apply_timestamp_limits(
    scores: Tensor, on: Tensor, limits: tuple[Tensor, Tensor, Tensor], times: Timestamps
) -> Tensor:
    # As floats, which hold token ids exactly and compare faster than int64 does.
    lowest_other, earliest, latest = (limit.float() for limit in limits)
    token = torch.arange(scores.shape[1], device=scores.device, dtype=torch.float32)
    timely = (token >= earliest) & (token <= latest)
    other = (token >= lowest_other) & (token < times.off)
    # A timestamp comes next if all of them together are likelier than any other one token.
    stamps = torch.where(timely, scores, -torch.inf)[:, times.first :].logsumexp(1, keepdim=True)
    due = stamps > torch.where(other, scores, -torch.inf).amax(dim=1, keepdim=True)
    return torch.where(~on | timely | (other & ~due), scores, -torch.inf)
