"""Measures the memory of a server's processes, for its metrics."""

import contextlib
import os
from collections import Counter
from collections.abc import Sequence

import psutil

from model_runtime.machine import process_memory
from slotstream_protos.v1.admin_pb2 import ReplicaStats

_ROLES = {"cache": "cache daemon", "encoder": "encoder", "decoder": "decoder"}


def memory_by_process(replicas: Sequence[ReplicaStats], root: int) -> Counter[tuple[str, str]]:
    """Returns bytes by (process, replica), for `root` with all below it, and for every worker.

    Blocks while the kernel walks their page tables.
    """
    workers = {
        (role, replica.replica): getattr(replica, field)
        for replica in replicas
        if replica.ready
        for field, role in _ROLES.items()
    }
    labels = {stats.pid: label for label, stats in workers.items()}
    labels |= {root: ("launcher", "")}  # Where they are threads of it, it counts once.
    top = psutil.Process(root)
    found: Counter[tuple[str, str]] = Counter()
    local = [top, *top.children(recursive=True)]
    for process in local:
        with contextlib.suppress(psutil.Error):
            is_gateway = process.pid == os.getpid() or "gateway-" in "".join(process.cmdline()[-1:])
            label = ("gateway", "") if is_gateway else labels.get(process.pid, ("other", ""))
            found[label] += process_memory(process)
    for label, stats in workers.items():
        if stats.pid not in {process.pid for process in local}:
            found[label] = stats.memory_bytes
    return found
