"""What the service asks of a model family's encoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True)
class Window:
    media: bytes  # as in EncodeRequest
    full: bool = False  # Never use the cached tail.


class Encoder(Protocol):
    cached_tail: bool

    def blank(self) -> Window:
        """A window to warm up with."""

    def check(self, window: Window) -> None:
        """Raises ValueError unless the window has the form that this model reads."""

    def encode(self, windows: Sequence[Window]) -> Tensor:
        """[windows, positions, width]; fewer positions than a slot has, if the tail is used."""

    def write(self, encoded: Tensor, slots: Sequence[int]) -> None:
        """Fills one whole cross slot from each encoded window."""
