"""Lets other processes map the pool: by CUDA IPC on a GPU, by shared memory on a CPU."""

import atexit
import contextlib
import inspect
import mmap
import os
import pickle
import sys
import tempfile
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from cache_daemon.pool import Layout, Pool
from model_runtime.errors import StartupError

_SHM = Path("/dev/shm")
# A process cannot open its own CUDA IPC handle, so writers beside the daemon look here.
_OWN_POOLS: weakref.WeakValueDictionary[str, "SharedPool"] = weakref.WeakValueDictionary()


class SharedPool:
    """The daemon's side. All memory is committed here, so that load never grows it."""

    def __init__(self, layout: Layout, device: torch.device, epoch: str) -> None:
        self._files = contextlib.ExitStack()
        self._openers: list[Callable[[], Tensor]] = []
        try:
            if device.type == "cuda":
                self.pool = Pool.allocate(layout, device)
            else:
                for shape in (layout.cross_shape, layout.self_shape):
                    path = self._create_file(layout.bytes_of(shape))
                    self._openers.append(partial(_map_file, path, shape, layout.dtype))
                self.pool = Pool(*(open_tensor().zero_() for open_tensor in self._openers))
        except (OSError, torch.OutOfMemoryError) as error:
            self.close()
            cause = str(error).split(". ")[0]
            raise StartupError(
                f"too little memory for the pool ({cause}); lower --slots"
            ) from error
        _OWN_POOLS[epoch] = self

    def export(self) -> bytes:
        """A handle for one writer in another process."""
        tensors = self.pool.cross, self.pool.selves
        return pickle.dumps(self._openers or [_export_cuda(tensor) for tensor in tensors])

    def close(self) -> None:
        self._files.close()

    def _create_file(self, size: int) -> str:
        if sys.platform == "linux":
            # Unlike a file in /dev/shm, this needs no room there and dies with its last user.
            descriptor = os.memfd_create("slotstream-pool")
            self._files.callback(os.close, descriptor)
            os.posix_fallocate(descriptor, 0, size)
            return f"/proc/{os.getpid()}/fd/{descriptor}"
        folder = self._files.enter_context(tempfile.TemporaryDirectory(prefix="slotstream-"))
        path = Path(folder, "pool")
        path.touch()
        os.truncate(path, size)
        return str(path)


def map_pool(handle: bytes, epoch: str) -> Pool:
    """The writer's side. The handle is trusted: it comes from our own daemon, on this machine."""
    if own := _OWN_POOLS.get(epoch):
        return own.pool
    try:
        return Pool(*(open_tensor() for open_tensor in pickle.loads(handle)))
    except (OSError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        raise StartupError(f"the pool cannot be shared with this process: {cause}") from error


def _export_cuda(tensor: Tensor) -> Callable[[], Tensor]:
    rebuild, values = reduce_tensor(tensor)
    arguments = inspect.signature(rebuild).bind(*values).arguments
    # With the handle come a reference count and an event, each in a file that would outlive a
    # killed daemon. The pool needs neither: it is never freed, and each hand-over synchronises.
    for path in _SHM.glob(f"cuda.shm.*.{os.getpid():x}.*"):
        path.unlink()
    for path in _SHM.glob(f"torch_{os.getpid()}_*"):
        path.unlink()
        atexit.register(path.touch)  # torch removes it at exit, and aborts if it cannot.
    return partial(rebuild, **arguments | {"event_sync_required": False})


def _map_file(path: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    with Path(path).open("r+b") as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=dtype).view(shape)
