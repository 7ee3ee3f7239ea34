"""The order in which waiting work is served, at every stage. Plain integers."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

# How often more urgent work may go ahead of a priority's next in line.
MAX_OVERTAKES = 8


class Priority(IntEnum):
    """The lower goes first."""

    HIGH = 0  # live audio
    NORMAL = 1  # short recordings, and images
    LOW = 2  # long recordings


class Ticket(NamedTuple):
    priority: Priority = Priority.NORMAL
    client: str = ""


class FairQueue(Generic[T]):
    """By priority, yet starving none; within a priority, clients take turns; then as they came."""

    def __init__(self) -> None:
        # For each priority, the clients in turn, and what each has waiting.
        self._lines: list[OrderedDict[str, dict[T, None]]] = [OrderedDict() for _ in Priority]
        self._overtaken = [0 for _ in Priority]
        self._tickets: dict[T, Ticket] = {}

    def __len__(self) -> int:
        return len(self._tickets)

    def __contains__(self, item: T) -> bool:
        return item in self._tickets

    def __iter__(self) -> Iterator[T]:
        return (item for line in self._lines for items in line.values() for item in items)

    def add(self, item: T, ticket: Ticket) -> None:
        self._tickets[item] = ticket
        self._lines[ticket.priority].setdefault(ticket.client, {})[item] = None

    def peek(self, may_go: Callable[[T], bool] = lambda _: True) -> T | None:
        """Returns whose turn it is. A priority whose next in line may not go is passed over."""
        for priority in sorted(Priority, key=lambda each: self._overtaken[each] < MAX_OVERTAKES):
            for items in self._lines[priority].values():
                if may_go(first := next(iter(items))):
                    return first
                break
        return None

    def serve(self, item: T) -> None:
        """Removes it, and counts that as its client's turn."""
        priority, client = self._tickets[item]
        self._lines[priority].move_to_end(client)
        self._overtaken[priority] = 0
        for later in range(priority + 1, len(Priority)):
            self._overtaken[later] += bool(self._lines[later])
        self.remove(item)

    def remove(self, item: T) -> None:
        priority, client = self._tickets.pop(item)
        line = self._lines[priority]
        del line[client][item]
        if not line[client]:
            del line[client]
        if not line:
            self._overtaken[priority] = 0
