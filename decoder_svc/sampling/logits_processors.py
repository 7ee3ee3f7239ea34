"""The logits processors, as tensor masks. Each row has its own parameters, and none branches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from decoder_svc.layers import padded_vocab
from decoder_svc.rows import Row
from model_runtime.config import MAX_PHRASE_TOKENS, MAX_PHRASES, ModelSpec

NO_TOKEN = -1


@dataclass(frozen=True)
class LogitsProcessorState:
    """What the processors keep on the device, for each self slot. The scratch slots' suppressed
    tokens are the checkpoint's own, and serve every job that has no others."""

    tokens: Tensor  # [slots, positions]
    sampled: Tensor  # [slots, positions]: the token that was chosen to follow each
    # Added to the logits: 0 or -inf. [slots, padded_vocab]
    suppressed: Tensor
    # Each phrase's last token first, then NO_TOKEN. [slots, MAX_PHRASES, MAX_PHRASE_TOKENS]
    phrases: Tensor
    # Tokens that cannot start the text.
    begin_suppressed: Tensor

    @classmethod
    def create(cls, spec: ModelSpec, slots: int, device: torch.device) -> Self:
        suppressed = torch.zeros(padded_vocab(spec))
        suppressed[[t for t in spec.suppress_tokens if t < spec.vocab_size]] = -torch.inf
        # The processors send what they do not suppress to the last logit, which is no token.
        begin_suppressed = [*spec.begin_suppress_tokens, padded_vocab(spec) - 1]
        tokens = torch.zeros((slots, spec.max_target_positions), dtype=torch.int64, device=device)
        return cls(
            tokens=tokens,
            sampled=tokens.clone(),
            suppressed=suppressed.to(device).repeat(slots, 1),
            phrases=torch.full((slots, MAX_PHRASES, MAX_PHRASE_TOKENS), NO_TOKEN, device=device),
            begin_suppressed=torch.tensor(begin_suppressed, device=device),
        )

    def by_slot(self) -> tuple[Tensor, ...]:
        """Returns the tensors whose first dimension is the self slots."""
        return self.tokens, self.sampled, self.suppressed, self.phrases

    def set_suppressed(
        self, slot: int, allowed: Sequence[int], suppressed: Sequence[Sequence[int]]
    ) -> None:
        mask = self.suppressed[slot]
        if allowed:
            mask.fill_(-torch.inf)[list(allowed)] = 0
        else:
            mask.copy_(self.suppressed[-1])
        if words := [phrase[0] for phrase in suppressed if len(phrase) == 1]:
            mask[words] = -torch.inf
        self.phrases[slot] = NO_TOKEN
        if phrases := [phrase for phrase in suppressed if len(phrase) > 1]:
            padded = [[*reversed(p), *[NO_TOKEN] * (MAX_PHRASE_TOKENS - len(p))] for p in phrases]
            self.phrases[slot, : len(phrases)] = torch.tensor(padded)


_CONTEXT = MAX_PHRASE_TOKENS - 1


def process_logits(
    logits: Tensor,
    origin: Tensor,
    row: Row[Tensor],
    processors: LogitsProcessorState,
    spec: ModelSpec,
) -> Tensor:
    """`logits` is [rows, padded_vocab]. `origin`, from which the repetition penalty scales them,
    and the row's fields are [rows, 1]."""
    scores = logits + processors.suppressed[row.suppression[:, 0]]
    nowhere = scores.shape[1] - 1  # Beyond the vocabulary, so a harmless place to write to.
    at = torch.arange(spec.max_target_positions, device=scores.device)
    history = torch.where(at <= row.position, processors.tokens[row.self_slot[:, 0]], NO_TOKEN)
    back = row.position - at[:_CONTEXT]
    recent = torch.where(back >= 0, history.gather(1, back.clamp(min=0)), NO_TOKEN)  # latest first
    generated = row.position + 1 - row.prompt_length

    seen = torch.where(history == NO_TOKEN, nowhere, history)
    penalised = _penalise(scores.gather(1, seen) - origin, row.repetition_penalty) + origin
    scores = scores.scatter(1, seen, penalised)
    phrases = processors.phrases[row.suppression[:, 0]]
    forbidden = [
        torch.where(_repeats_ngram(history, recent, row.no_repeat_ngram_size), seen, nowhere),
        torch.where(_completes_phrase(phrases, recent), phrases[:, :, 0], nowhere),
        torch.where(generated == 0, processors.begin_suppressed, nowhere),
        torch.where(generated < row.min_new_tokens, spec.eos_token_id, nowhere),
    ]
    scores = scores.scatter(1, torch.cat(forbidden, dim=1), -torch.inf)
    return _apply_timestamp_rules(scores, row, history, recent, spec) if spec.timestamps else scores


def _penalise(scores: Tensor, penalty: Tensor) -> Tensor:
    return torch.where(scores < 0, scores * penalty, scores / penalty)


def _repeats_ngram(history: Tensor, recent: Tensor, size: Tensor) -> Tensor:
    """The positions whose token would end an n-gram for the second time. [rows, positions]"""
    length = history.shape[1]
    padded = torch.cat([torch.full_like(recent, NO_TOKEN - 1), history], dim=1)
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


def _apply_timestamp_rules(
    scores: Tensor, row: Row[Tensor], history: Tensor, recent: Tensor, spec: ModelSpec
) -> Tensor:
    """Text starts with a timestamp. Later ones come in pairs, which end one segment and open the
    next, or singly before the end of the text. They never go back, and no segment is empty."""
    times = spec.timestamps
    assert times is not None
    generated = row.position + 1 - row.prompt_length
    starting = generated == 0
    after_timestamp = (generated >= 1) & (recent[:, :1] >= times.first)
    opened = after_timestamp & ((generated < 2) | (recent[:, 1:2] >= times.first))
    closed = after_timestamp & ~opened
    in_text = torch.arange(spec.max_target_positions, device=scores.device) >= row.prompt_length
    last = torch.where(in_text, history, NO_TOKEN).amax(dim=1, keepdim=True)  # They are highest.
    earliest = torch.where(closed, last, last + 1).clamp(min=times.first)
    latest = torch.where(starting, times.first + times.max_initial, spec.vocab_size)

    # Words stand or fall together, so only the few tokens after them need a mask each.
    words, rest = scores[:, : spec.eos_token_id], scores[:, spec.eos_token_id :]
    token = torch.arange(spec.eos_token_id, scores.shape[1], device=scores.device)
    timely = ~opened & (token >= earliest) & (token <= latest)
    special = ~starting & (token < times.off)
    no_words = starting | closed
    # A timestamp is due if all of them together are likelier than any other one token.
    best_word = torch.where(no_words, -torch.inf, words.amax(dim=1, keepdim=True))
    best_special = torch.where(special, rest, -torch.inf).amax(dim=1, keepdim=True)
    stamps = torch.where(timely, rest, -torch.inf).logsumexp(dim=1, keepdim=True)
    due = stamps > torch.maximum(best_word, best_special)
    on = row.timestamps != 0
    words = words + torch.where(on & (no_words | due), -torch.inf, 0.0)
    return torch.cat([words, torch.where(~on | timely | (special & ~due), rest, -torch.inf)], dim=1)
