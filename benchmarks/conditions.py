"""What a figure was measured on."""

import os
import platform
import re
import subprocess
from pathlib import Path

import psutil

from benchmarks.peers.catalogue import CORES
from benchmarks.peers.install import ROOT

# The instructions that decide how fast int8 products are.
_FEATURES = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "amx_int8", "asimddp", "i8mm")
AVX2_ONLY = "AVX2 only"
# By the first of these features that a processor has.
_KINDS = {
    "amx_int8": "AMX",
    "avx512_vnni": "VNNI",
    "avx_vnni": "VNNI",
    "asimddp": "Arm dot product",
    "avx2": AVX2_ONLY,
}
# Each library picks its own instructions. OpenVINO follows oneDNN's variable.
AVX2_LIMITS = {
    "SLOTSTREAM_KERNELS": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
    "CT2_FORCE_CPU_ISA": "AVX2",
}


def limit_to_avx2() -> None:
    """Keeps every process that is started from now on, ours or a peer's, to AVX2."""
    os.environ.update(AVX2_LIMITS)


def is_limited_to_avx2() -> bool:
    return AVX2_LIMITS.items() <= os.environ.items()


def processor_kind() -> str:
    """Returns the kind that this machine's speed targets are set for."""
    features = _cpuinfo().split()
    if is_limited_to_avx2() and "avx2" in features:
        return AVX2_ONLY
    return next((kind for feature, kind in _KINDS.items() if feature in features), "other")


def hardware() -> str:
    description = _cpuinfo()
    name = re.search(r"model name\s*: (.+)", description)
    features = ", ".join(each for each in _FEATURES if each in description.split())
    features += "; limited to AVX2" * is_limited_to_avx2()
    processor = f"{CORES} cores of {name[1] if name else platform.machine()} ({features})"
    return f"{processor_kind()}: {processor}, {psutil.virtual_memory().total / 2**30:.0f} GiB"


def commit(checkout: Path = ROOT) -> str:
    command = ["git", "rev-parse", "--short", "HEAD"]
    return subprocess.run(command, cwd=checkout, capture_output=True, text=True).stdout.strip()


def _cpuinfo() -> str:
    return Path("/proc/cpuinfo").read_text()
