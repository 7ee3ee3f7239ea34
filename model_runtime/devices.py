"""Where a replica computes, and in which number formats."""

from dataclasses import dataclass

import psutil
import torch

from model_runtime.config import ReplicaConfig, StartupError

_FLOATS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str  # never "auto"

    @property
    def dtype(self) -> torch.dtype:
        """Of activations."""
        return _FLOATS.get(self.precision, torch.float32)

    @property
    def cache_dtype(self) -> torch.dtype:
        return _FLOATS.get(self.precision, torch.float16)

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    def uuid(self) -> str:
        return str(torch.cuda.get_device_properties(self.device).uuid) if self.is_cuda else "cpu"

    def synchronize(self) -> None:
        """Returns when all that this process has launched is visible to the others."""
        if self.is_cuda:
            torch.cuda.synchronize(self.device)


def cuda_device_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def has_avx2() -> bool:
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def choose_runtime(config: ReplicaConfig) -> Runtime:
    if config.device != "cpu" and cuda_device_count():
        if config.precision == "int8":
            raise StartupError("--precision int8 is for CPUs; on a GPU use float16 or bfloat16")
        precision = "float16" if config.precision == "auto" else config.precision
        return Runtime(torch.device("cuda", 0), precision)
    if config.device == "cuda":
        cause = "no CUDA device is visible" if torch.version.cuda else "this torch has no CUDA"
        raise StartupError(f"--device cuda: {cause} (torch {torch.__version__})")
    if config.precision == "int8" and not has_avx2():
        raise StartupError("--precision int8 needs an x86 CPU with AVX2; use float32")
    tuned = "int8" if has_avx2() else "float32"
    return Runtime(torch.device("cpu"), tuned if config.precision == "auto" else config.precision)


def use_threads(config: ReplicaConfig) -> None:
    """Sets the calling thread's team. Ray would leave it at one thread."""
    process = psutil.Process()
    cores = psutil.cpu_count(logical=False) or 1
    allowed = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else cores
    torch.set_num_threads(config.threads or min(cores, allowed))
