"""What a process and all its descendants hold. Linux only: no other system reports PSS."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import psutil

Result = TypeVar("Result")


def memory_bytes(pid: int) -> int:
    """PSS, in which a page that processes share counts once."""
    return _total(pid, lambda process: process.memory_full_info().pss)


def open_files(pid: int) -> int:
    return _total(pid, psutil.Process.num_fds)


def cpu_seconds(pid: int) -> float:
    return _total(pid, lambda process: round(1000 * sum(process.cpu_times()[:2]))) / 1000


async def peak_memory_until_exit(process: asyncio.subprocess.Process) -> int:
    """The most of its tree's PSS and its own highest RSS, which no sample can miss."""
    peak = 0
    while process.returncode is None:
        with suppress(psutil.NoSuchProcess, OSError):
            own = re.findall(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
            peak = max(peak, memory_bytes(process.pid), *(1024 * int(size) for size in own))
        await asyncio.sleep(0.1)
    return peak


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
