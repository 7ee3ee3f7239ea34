"""The static KV cache: the keys and values of every slot, in two tensors that never move.

Other processes map it by CUDA IPC on a GPU, and by shared memory on a CPU.
"""

import atexit
import contextlib
import hashlib
import inspect
import math
import mmap
import os
import pickle
import sys
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from model_runtime.config import InvalidInput, ModelSpec, StartupError
from model_runtime.devices import Runtime
from model_runtime.kernels.plain import SCALE_BYTES, from_cache

if TYPE_CHECKING:
    from transformers import EncoderDecoderCache

# Slots at the end of each tensor that are never leased. Spare rows and warm-up use the first. The
# self-test needs two, to tell a step that follows its rows' slots from one that does not.
SCRATCH_SLOTS = 2
_MARK_LENGTH = 8
_MARK_OWNERS = ("daemon", "encoder", "decoder")


@dataclass(frozen=True)
class KVCacheLayout:
    # Both are (layers, keys and values, slots, heads, positions, head_dim).
    cross_shape: tuple[int, ...]
    self_shape: tuple[int, ...]
    cross_dtype: torch.dtype
    self_dtype: torch.dtype

    @classmethod
    def of(cls, spec: ModelSpec, runtime: Runtime, cross_slots: int, self_slots: int) -> Self:
        def shape(slots: int, positions: int, dtype: torch.dtype) -> tuple[int, ...]:
            decoder = spec.decoder
            width = decoder.head_dim + (SCALE_BYTES if dtype == torch.int8 else 0)
            return decoder.num_layers, 2, slots, decoder.num_heads, positions, width

        positions = spec.max_source_positions
        if spec.time_map_heads:  # A window's time map, in float16, follows its keys and values.
            one = shape(1, 1, runtime.cross_dtype)
            positions += math.ceil(2 * positions**2 / _bytes_of(one, runtime.cross_dtype))
        return cls(
            shape(cross_slots + SCRATCH_SLOTS, positions, runtime.cross_dtype),
            shape(self_slots + SCRATCH_SLOTS, spec.max_target_positions, runtime.cache_dtype),
            runtime.cross_dtype,
            runtime.cache_dtype,
        )

    @property
    def tensors(self) -> list[tuple[tuple[int, ...], torch.dtype]]:
        return [(self.cross_shape, self.cross_dtype), (self.self_shape, self.self_dtype)]

    @property
    def cross_slots(self) -> int:
        return self.cross_shape[2] - SCRATCH_SLOTS

    @property
    def self_slots(self) -> int:
        return self.self_shape[2] - SCRATCH_SLOTS

    @property
    def cross_bytes(self) -> int:
        return _bytes_of(self.cross_shape, self.cross_dtype) // self.cross_shape[2]

    @property
    def self_bytes(self) -> int:
        return _bytes_of(self.self_shape, self.self_dtype) // self.self_shape[2]

    @property
    def total_bytes(self) -> int:
        return sum(_bytes_of(*tensor) for tensor in self.tensors)


def _bytes_of(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    return math.prod(shape) * dtype.itemsize


@dataclass(frozen=True)
class KVCache:
    cross_kv: Tensor
    self_kv: Tensor

    @classmethod
    def allocate(cls, layout: KVCacheLayout, device: torch.device) -> Self:
        return cls(
            torch.zeros(layout.cross_shape, dtype=layout.cross_dtype, device=device),
            torch.zeros(layout.self_shape, dtype=layout.self_dtype, device=device),
        )

    @property
    def scratch_cross(self) -> int:
        return self.cross_kv.shape[2] - SCRATCH_SLOTS

    @property
    def scratch_self(self) -> int:
        return self.self_kv.shape[2] - SCRATCH_SLOTS

    def write_time_maps(self, spec: ModelSpec, slots: Tensor, time_maps: Tensor) -> None:
        """Keeps each of [slots, positions, positions] beyond the positions that any row reads."""
        room, spare = self._time_map_room(spec), spec.max_source_positions - time_maps.shape[1]
        data = F.pad(time_maps.half(), (0, spare, 0, spare)).flatten(1).view(torch.uint8)
        data = F.pad(data, (0, room[0].numel() - data.shape[1]))
        room[slots] = data.unflatten(1, room.shape[1:])

    def read_time_map(self, spec: ModelSpec, slot: int, length: int) -> Tensor:
        """Returns float32 [length, length]."""
        most = spec.max_source_positions
        data = self._time_map_room(spec)[slot].flatten()[: 2 * most**2]
        return data.view(torch.float16).view(most, most)[:length, :length].float()

    def _time_map_room(self, spec: ModelSpec) -> Tensor:
        """Returns the bytes after each cross slot's keys and values, as [slots, ...]."""
        return self.cross_kv[..., spec.max_source_positions :, :].view(torch.uint8).movedim(2, 0)

    def as_cache(
        self, cross_slots: slice, self_slots: slice, length: int, cross_length: int
    ) -> "EncoderDecoderCache":
        """Returns these slots as transformers' static cache, filled to these lengths.

        Nothing is copied, except that int8 cross slots become floats.
        """
        from transformers import Cache, EncoderDecoderCache, StaticLayer  # Seconds to import.

        def wrap(tensor: Tensor, filled: int) -> Cache:
            layers = [StaticLayer(max_cache_len=tensor.shape[4]) for _ in tensor]
            for layer, (keys, values) in zip(layers, tensor, strict=True):
                layer.lazy_initialization(keys[:0], values[:0])
                layer.keys, layer.values, layer.batch_size = keys, values, len(keys)
                layer.cumulative_length += filled
            return Cache(layers=list(layers))

        cross = from_cache(self.cross_kv[:, :, cross_slots, :, :cross_length], self.self_kv.dtype)
        return EncoderDecoderCache(
            wrap(self.self_kv[:, :, self_slots], length), wrap(cross, cross_length)
        )

    def leave_mark(self, owner: str, epoch: str) -> None:
        """Writes a value by which other processes can tell that they see the same memory."""
        self._mark_place(owner).copy_(_mark(owner, epoch))

    def has_mark(self, owner: str, epoch: str) -> bool:
        return torch.equal(self._mark_place(owner).float().cpu(), _mark(owner, epoch))

    def _mark_place(self, owner: str) -> Tensor:
        # The end of the scratch slot, which spare rows and warm-up never reach.
        return self.self_kv[
            0, 0, self.scratch_self, 0, -1 - _MARK_OWNERS.index(owner), :_MARK_LENGTH
        ]


def _mark(owner: str, epoch: str) -> Tensor:
    # Bytes are exact in every float format that we use.
    digest = hashlib.sha256(f"{owner} {epoch}".encode()).digest()
    return torch.tensor(list(digest[:_MARK_LENGTH]), dtype=torch.float32)


_SHM = Path("/dev/shm")
# A process cannot open its own CUDA IPC handle, so writers beside the daemon look here.
_OWN_POOLS: weakref.WeakValueDictionary[str, "SharedKVCache"] = weakref.WeakValueDictionary()


class SharedKVCache:
    """The daemon's side. All memory is committed here, so that load never grows it."""

    def __init__(self, layout: KVCacheLayout, device: torch.device, epoch: str) -> None:
        self._files = contextlib.ExitStack()
        self._openers: list[Callable[[], Tensor]] = []
        try:
            if device.type == "cuda":
                self.kv_cache = KVCache.allocate(layout, device)
            else:
                for shape, dtype in layout.tensors:
                    path = self._create_file(_bytes_of(shape, dtype))
                    self._openers.append(partial(_map_file, path, shape, dtype))
                self.kv_cache = KVCache(*(open_tensor().zero_() for open_tensor in self._openers))
        except (OSError, torch.OutOfMemoryError) as error:
            self.close()
            cause = str(error).split(". ")[0]
            raise StartupError(
                f"too little memory for the pool ({cause}); lower --slots"
            ) from error
        _OWN_POOLS[epoch] = self

    def export(self) -> bytes:
        """A handle for one writer in another process."""
        tensors = self.kv_cache.cross_kv, self.kv_cache.self_kv
        try:
            return pickle.dumps(self._openers or [_export_cuda(tensor) for tensor in tensors])
        except RuntimeError as error:
            raise InvalidInput(_without_ipc(error)) from error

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


def map_kv_cache(handle: bytes, epoch: str) -> KVCache:
    """The writer's side. The handle is trusted: it comes from our own daemon, on this machine."""
    if own := _OWN_POOLS.get(epoch):
        return own.kv_cache
    try:
        return KVCache(*(open_tensor() for open_tensor in pickle.loads(handle)))
    except OSError as error:
        raise StartupError(f"the pool cannot be shared with this process: {error}") from error
    except RuntimeError as error:
        raise StartupError(_without_ipc(error)) from error


def _without_ipc(error: RuntimeError) -> str:
    return (
        f"the pool cannot be shared between processes ({str(error).splitlines()[0]}): this system"
        " lacks CUDA IPC, as Jetson and WSL2 do; use --executor thread, or --device cpu"
    )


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
