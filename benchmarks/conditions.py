"""What a figure was measured on."""

import platform
import re
import subprocess
from pathlib import Path

import psutil

from benchmarks.peers.catalogue import CORES
from benchmarks.peers.install import ROOT

# The instructions that decide how fast int8 products are.
_FEATURES = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "amx_int8", "asimddp", "i8mm")


def hardware() -> str:
    description = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.+)", description)
    features = ", ".join(each for each in _FEATURES if each in description.split())
    memory = psutil.virtual_memory().total / 2**30
    return (
        f"{CORES} cores of {name[1] if name else platform.machine()} ({features}), {memory:.0f} GiB"
    )


def commit() -> str:
    command = ["git", "rev-parse", "--short", "HEAD"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()
