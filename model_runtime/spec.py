"""The shapes and special tokens that every model family has."""

from dataclasses import dataclass
from typing import ClassVar, Literal


@dataclass(frozen=True)
class Stack:
    """The shape of an encoder's or a decoder's transformer layers."""

    layers: int
    width: int
    heads: int
    hidden: int  # of the feed-forward block
    norm_eps: float

    @property
    def head_dim(self) -> int:
        return self.width // self.heads


@dataclass(frozen=True)
class Timestamps:
    first: int  # the token for 0.00 s; all later tokens are timestamps
    off: int  # <|notimestamps|>
    max_initial: int  # the latest first timestamp, counted from `first`


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    family: ClassVar[str]
    kind: ClassVar[Literal["speech", "vision"]]

    encoder: Stack
    decoder: Stack
    vocab: int
    max_tokens: int  # positions of a self slot
    window_positions: int  # positions of a cross slot
    start_token: int
    stop_token: int
    suppressed_tokens: tuple[int, ...] = ()
    suppressed_first_tokens: tuple[int, ...] = ()
    timestamps: Timestamps | None = None
    alignment_heads: tuple[tuple[int, int], ...] = ()  # (layer, head)
