"""What the decoding rules remember between steps, on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from decoder_svc.model import padded_vocab
from model_runtime.limits import MAX_PHRASE_TOKENS, MAX_PHRASES
from model_runtime.spec import ModelSpec

NO_TOKEN = -1


@dataclass(frozen=True)
class Tables:
    """One entry for each self slot. The scratch slot's bans are the checkpoint's own, and serve
    every job that has no others."""

    tokens: Tensor  # [slots, positions]
    # Added to the logits: 0 or -inf. [slots, padded_vocab]
    banned: Tensor
    # Each phrase's last token first, then NO_TOKEN. [slots, MAX_PHRASES, MAX_PHRASE_TOKENS]
    phrases: Tensor
    # Tokens that cannot start the text.
    banned_first: Tensor

    @classmethod
    def create(cls, spec: ModelSpec, slots: int, device: torch.device) -> Self:
        banned = torch.zeros(padded_vocab(spec))
        banned[[token for token in spec.suppressed_tokens if token < spec.vocab]] = -torch.inf
        # The rules send what they do not ban to the last logit, which is no token.
        banned_first = [*spec.suppressed_first_tokens, padded_vocab(spec) - 1]
        return cls(
            tokens=torch.zeros((slots, spec.max_tokens), dtype=torch.int64, device=device),
            banned=banned.to(device).repeat(slots, 1),
            phrases=torch.full((slots, MAX_PHRASES, MAX_PHRASE_TOKENS), NO_TOKEN, device=device),
            banned_first=torch.tensor(banned_first, device=device),
        )

    def set_bans(
        self, slot: int, allowed: Sequence[int], suppressed: Sequence[Sequence[int]]
    ) -> None:
        banned = self.banned[slot]
        if allowed:
            banned.fill_(-torch.inf)[list(allowed)] = 0
        else:
            banned.copy_(self.banned[-1])
        if words := [phrase[0] for phrase in suppressed if len(phrase) == 1]:
            banned[words] = -torch.inf
        self.phrases[slot] = NO_TOKEN
        if phrases := [
            [*reversed(phrase), *[NO_TOKEN] * (MAX_PHRASE_TOKENS - len(phrase))]
            for phrase in suppressed
            if len(phrase) > 1
        ]:
            self.phrases[slot, : len(phrases)] = torch.tensor(phrases)
