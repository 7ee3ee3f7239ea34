"""What this process may use: cores and memory within a container's limits, and a cache folder."""

import contextlib
import ctypes
import functools
import logging
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil

log = logging.getLogger(__name__)

CGROUP = Path("/sys/fs/cgroup")
_MEMORY_SECONDS = 30
_MEMORY_FILES = (  # versions 2 and 1
    ("memory.max", "memory.current", "inactive_file"),
    ("memory/memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def usable_cores(cgroup: Path = CGROUP) -> int:
    """Counts the physical cores that `taskset` and a container's quota leave this process."""
    limits = [psutil.cpu_count(logical=False) or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for names in ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]:  # v2 and v1
        if (cgroup / names[0]).exists():
            quota, period = " ".join((cgroup / name).read_text() for name in names).split()
            if quota.isdecimal():
                limits.append(int(quota) // int(period))
    return max(1, min(limits))


def available_memory(cgroup: Path = CGROUP) -> int:
    """Returns the bytes that are free, on the machine and under a container's limit."""
    return min(psutil.virtual_memory().available, unused_in_container(cgroup))


def unused_in_container(root: Path) -> int:
    """Returns the bytes left under the limit of the cgroup at `root`, which psutil cannot see."""
    for limit_file, usage_file, reclaimable in _MEMORY_FILES:
        path = root / limit_file
        if path.exists() and (limit := path.read_text().strip()) != "max":
            stats = dict(map(str.split, path.with_name("memory.stat").read_text().splitlines()))
            used = int(path.with_name(usage_file).read_text()) - int(stats[reclaimable])
            return int(limit) - used
    return sys.maxsize


def process_memory(process: psutil.Process) -> int:
    """Returns its PSS, in which shared pages count once across processes, or else its RSS."""
    memory = process.memory_full_info()
    return int(getattr(memory, "pss", memory.rss))


def own_memory() -> int:
    """Returns a recent `process_memory` of this process. Each measurement takes milliseconds."""
    return _own_memory(int(time.monotonic() / _MEMORY_SECONDS))


@functools.lru_cache(maxsize=1)
def _own_memory(period: int) -> int:
    return process_memory(psutil.Process())


def return_freed_memory() -> None:
    """Gives the system what glibc's heap would keep after a burst of work."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def cache_folder(*, writable: bool = True) -> Path:
    """Returns the folder for what was compiled. All of it can be deleted.

    Where the usual one is read-only, a temporary folder takes what is new.
    """
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
    usual /= "slotstream"
    if not writable:
        return usual
    if usual.is_absolute():  # A user without a home keeps the tilde.
        with contextlib.suppress(OSError):
            usual.mkdir(parents=True, exist_ok=True)
            if os.access(usual, os.W_OK):
                return usual
    return _temporary_cache(usual)


@functools.cache
def _temporary_cache(usual: Path) -> Path:
    folder = Path(tempfile.gettempdir(), f"slotstream_cache_{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    # Libraries are loaded from it, so one that another user has prepared will not do.
    if (status := folder.lstat()).st_uid != os.getuid() or status.st_mode & 0o077:
        folder = Path(tempfile.mkdtemp(prefix="slotstream_cache_"))
    log.warning(
        "%s cannot be written, so compiled code goes to %s; set XDG_CACHE_HOME to keep it",
        *(usual, folder),
    )
    return folder
