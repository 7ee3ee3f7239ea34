"""Where a replica computes, and in which number formats."""

import functools
import gc
import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from model_runtime.config import CudaProbe, KernelsChoice, ReplicaConfig, StartupError
from model_runtime.machine import return_freed_memory, usable_cores

log = logging.getLogger(__name__)

_collecting = threading.Lock()

_FLOATS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_AVX2 = ("avx2", "fma3", "f16c")
_AVX512_VNNI = (*_AVX2, "avx512_f", "avx512_bw", "avx512_dq", "avx512_vl", "avx512_vnni")
# What each backend of our own kernels needs of the processor, fastest first.
CPU_FEATURES = {
    "amx": (*_AVX512_VNNI, "amx_tile", "amx_int8"),
    "avx512_vnni": _AVX512_VNNI,
    "avx_vnni": (*_AVX2, "avx_vnni"),
    "avx2": _AVX2,
    "neon": ("neon", "dot"),
}

Launch = Callable[[], None]
# Records what a function launches, and returns a function that launches the same again.
Capture = Callable[[Launch], Launch]


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str  # never "auto"
    kernels: KernelsChoice = "auto"

    @property
    def backends(self) -> list[str]:
        """The names of the kernel backends to try, in order."""
        if self.device.type != "cpu":
            return ["triton"] if self.is_cuda else []
        if self.dtype != torch.float32:
            return ["torch"]
        names = [*cpu_backends(), "torch"]
        return names if self.kernels == "auto" else names[names.index(self.kernels) :]

    @property
    def dtype(self) -> torch.dtype:
        """Of activations."""
        return _FLOATS.get(self.precision, torch.float32)

    @property
    def cache_dtype(self) -> torch.dtype:
        return _FLOATS.get(self.precision, torch.float16)

    @property
    def cross_dtype(self) -> torch.dtype:
        """Of the cross slots, which are most of what a step of several rows reads."""
        return torch.int8 if self.precision == "int8" else self.cache_dtype

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    def uuid(self) -> str:
        return str(torch.cuda.get_device_properties(self.device).uuid) if self.is_cuda else "cpu"

    def record_event(self) -> Callable[[], None]:
        """Returns a function that waits until all can see what this thread has launched so far."""
        if not self.is_cuda:
            return lambda: None
        event = torch.cuda.Event()
        event.record()
        return event.synchronize

    def synchronize(self) -> None:
        self.record_event()()


class CudaCapture:
    """Captures CUDA graphs that never run at once, and so share one memory pool."""

    def __init__(self) -> None:
        self._memory = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(priority=torch.cuda.current_stream().priority)

    def __call__(self, launch: Launch) -> Launch:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._memory, self._stream, "thread_local"):
            launch()
        return graph.replay


@functools.cache
def probe_cuda() -> CudaProbe:
    """Runs one kernel, since torch also calls a card available that it has no code for."""
    if not torch.version.cuda:
        return CudaProbe(0, f"torch {torch.__version__} was built without it")
    try:
        torch.cuda.init()  # Unlike counting the devices, this raises the reason for having none.
        torch.ones(1, device="cuda").add(1).item()
    except RuntimeError as error:
        return CudaProbe(0, f"torch {torch.__version__} says: {str(error).splitlines()[0]}")
    return CudaProbe(torch.cuda.device_count())


def cpu_backends() -> list[str]:
    """Returns the names of our own kernels that this processor can run, fastest first."""
    has = torch.cpu.get_capabilities()
    return [name for name, features in CPU_FEATURES.items() if all(map(has.get, features))]


def has_avx2() -> bool:
    return "avx2" in cpu_backends()


def choose_runtime(config: ReplicaConfig) -> Runtime:
    if config.device != "cpu" and probe_cuda().devices:
        if config.precision == "int8":
            raise StartupError("--precision int8 is for CPUs; on a GPU use float16 or bfloat16")
        precision = "float16" if config.precision == "auto" else config.precision
        return Runtime(torch.device("cuda", 0), precision)
    if config.device == "cuda":
        raise probe_cuda().error()
    native = cpu_backends()
    if config.kernels not in (usable := ["auto", *native, "torch"]):
        choices = ", ".join(usable)
        raise StartupError(f"--kernels {config.kernels}: this processor can run only {choices}")
    if config.precision == "int8" and not native:
        raise StartupError("--precision int8 needs AVX2 or Arm's dot product; use float32")
    tuned = "int8" if native else "float32"
    chosen = tuned if config.precision == "auto" else config.precision
    return Runtime(torch.device("cpu"), chosen, config.kernels)


def compute_thread(
    name: str, config: ReplicaConfig, runtime: Runtime, *, high_priority: bool = False
) -> ThreadPoolExecutor:
    """Returns the thread of one half of a model, with its own team of threads and CUDA stream."""

    def set_up() -> None:
        torch.set_num_threads(config.threads or usable_cores())  # Ray would leave it at one.
        if runtime.is_cuda:
            torch.cuda.set_stream(torch.cuda.Stream(priority=-high_priority))

    return ThreadPoolExecutor(1, name, set_up)


def release_memory() -> None:
    """Gives back what a stopped service has left in a process that goes on."""
    with _collecting:  # A collection does nothing while another thread is in one.
        gc.collect()
    return_freed_memory()
    torch.cuda.empty_cache()


def slow_path(problem: str, error: Exception) -> str:
    """Logs why a faster way is not in use, and returns that as a warning for GetStats."""
    warning = f"{problem}: {(str(error).strip() or type(error).__name__).splitlines()[0]}"
    log.error("SLOW PATH: %s", warning)
    log.debug("In full:", exc_info=error)
    return warning
