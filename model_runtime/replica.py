"""What the three services of a replica are told at start."""

from dataclasses import dataclass
from typing import Literal

DeviceChoice = Literal["auto", "cpu", "cuda"]
PrecisionChoice = Literal["auto", "float32", "float16", "bfloat16", "int8"]

# For the processes that host the services; read when torch is imported.
PROCESS_ENVIRONMENT = {
    # Threads spin across the gaps between kernels, then sleep: the other service needs the cores.
    "GOMP_SPINCOUNT": "3000",
    "KMP_BLOCKTIME": "0",
    # Activations are reused from the heap, instead of being mapped and faulted in for each layer.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
    # CUDA IPC cannot share expandable segments.
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False",
}


@dataclass(frozen=True)
class ReplicaConfig:
    name: str  # of the model, as it is served
    source: str  # a hub name or a folder
    device: DeviceChoice = "auto"
    precision: PrecisionChoice = "auto"
    # Cross and self slots. None: sized from free memory.
    slots: int | None = None
    self_slots: int | None = None
    # The part of the device's memory that this replica may plan with.
    memory_share: float = 1.0
    # False: the step runs uncompiled, which starts sooner.
    compile: bool = True
    # None: on where `precision` is "auto" on a CPU and the model's size is known to bear it.
    cached_tail: bool | None = None
    # For tensor work, in the encoder and in the decoder. None: every core that we may use.
    threads: int | None = None
    # A writer that spends longer on one piece of work is hung. One encoder pass of a large model
    # on a busy CPU can take a good part of it.
    work_seconds: float = 120.0
