"""What a process and all its descendants hold. Linux only: no other system reports PSS."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

import psutil

Result = TypeVar("Result")


def memory_bytes(pid: int) -> int:
    """PSS, in which a page that processes share counts once."""
    return _total(pid, lambda process: process.memory_full_info().pss)


def open_files(pid: int) -> int:
    return _total(pid, psutil.Process.num_fds)


async def with_peak_memory(
    pid: int, work: Awaitable[Result], interval: float = 3.0
) -> tuple[Result, int]:
    """Samples seldom, because each sample walks the page tables on the cores under test."""
    task = asyncio.ensure_future(work)
    peak = 0
    try:
        while not task.done():
            await asyncio.wait([task], timeout=interval)
            peak = max(peak, await asyncio.to_thread(memory_bytes, pid))
    finally:
        task.cancel()
    return task.result(), peak


def _total(pid: int, read: Callable[[psutil.Process], int]) -> int:
    root = psutil.Process(pid)
    total = 0
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            total += read(process)
    return total
