"""Internal: the load generator of `slotstream bench` and of the project's benchmarks."""

import asyncio
import math
import time
from collections.abc import AsyncIterable, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from slotstream.client.results import Done, Event, Segment, TextDelta

Item = TypeVar("Item")


@dataclass(frozen=True)
class Reply:
    text: str
    # On the clock of time.monotonic. None if no text came.
    first_token_at: float | None
    audio_seconds: float = 0.0


@dataclass(frozen=True)
class Timing:
    reply: Reply
    began: float
    ended: float


@dataclass(frozen=True)
class Load:
    """What happened to each item, in the order of the items."""

    timings: list[Timing]

    @property
    def seconds(self) -> float:
        return max(each.ended for each in self.timings) - min(each.began for each in self.timings)

    @property
    def latencies(self) -> list[float]:
        return [each.ended - each.began for each in self.timings]

    @property
    def first_token_waits(self) -> list[float]:
        """Each time to first token, or the whole latency of a request that gave no text."""
        return [(each.reply.first_token_at or each.ended) - each.began for each in self.timings]

    @property
    def texts(self) -> list[str]:
        return [each.reply.text for each in self.timings]


async def run_load(
    send: Callable[[Item], Awaitable[Reply]], items: Sequence[Item], streams: int
) -> Load:
    """Sends each item once. A stream sends its next item when its last one is answered.

    The first failure ends the load and is raised: figures that left failures out would flatter.
    """
    waiting = iter(enumerate(items))
    timings: dict[int, Timing] = {}

    async def stream() -> None:
        for index, item in waiting:
            began = time.monotonic()
            reply = await send(item)
            timings[index] = Timing(reply, began, time.monotonic())

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(min(streams, len(items))):
                group.create_task(stream())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return Load([timings[index] for index in range(len(items))])


async def read_reply(events: AsyncIterable[Event]) -> Reply:
    text, first_token_at, audio_seconds = "", None, 0.0
    async for event in events:
        if first_token_at is None and isinstance(event, TextDelta | Segment):
            first_token_at = time.monotonic()
        if isinstance(event, Segment):
            text += event.text
        elif isinstance(event, Done):
            audio_seconds = event.duration
    return Reply(text.strip(), first_token_at, audio_seconds)


def percentile(values: Sequence[float], percent: int) -> float:
    """Returns the nearest-rank percentile, which is always a value that was seen."""
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]
