"""Reads single tensors from a checkpoint, so that each half loads only its own."""

import ctypes
import hashlib
import platform
from collections.abc import Callable
from functools import partial

import torch
from safetensors import safe_open
from torch import Tensor

from model_runtime.devices import Runtime
from model_runtime.folder import Folder
from model_runtime.kernels.backends import Backend
from model_runtime.layers import FloatLinear, LayerNorm, Linear, OpaqueLayerNorm


class Weights:
    def __init__(self, folder: Folder, runtime: Runtime, backend: Backend) -> None:
        self.runtime = runtime
        self.backend = backend
        self._folder = folder
        # Not mapped: every page that was read would count as our memory until loading ends.
        self._readers = self._open_all("pread")

    def _open_all(self, access: str) -> dict[str, Callable[[], Tensor]]:
        readers: dict[str, Callable[[], Tensor]] = {}
        for name in self._folder.weight_files():
            try:
                readers |= self._open(name, access)
            except Exception as error:  # Each format has errors of its own.
                cause = str(error).splitlines()[0]
                raise self._folder.error(f"{name} cannot be read ({cause})") from error
        return readers

    def _open(self, name: str, access: str) -> dict[str, Callable[[], Tensor]]:
        path = self._folder.path / name
        if path.suffix == ".safetensors":
            file = safe_open(path, framework="pt", backend=access)
            return {key: partial(file.get_tensor, key) for key in file.keys()}  # noqa: SIM118
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        return {key: partial(tensors.get, key) for key in tensors}

    def raw(self, *names: str) -> Tensor:
        """The first of these that is stored, as it is stored. Tied weights have several names."""
        for name in names:
            if name in self._readers:
                return self._readers[name]()
        raise self._folder.error(f"its weights lack {names[-1]}")

    def fingerprint(self) -> str:
        """A hash of the start of every tensor, which tells a fine-tune from its base model."""
        digest = hashlib.sha256()
        for _, read in sorted(self._open_all("mmap").items()):  # Mapped, only the starts are read.
            digest.update(read().flatten()[:256].half().numpy().tobytes())
        return digest.hexdigest()[:16]

    def tensor(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        # A copy, so that the file's mapping ends with the loading.
        return self.raw(name).to(self.runtime.device, dtype or self.runtime.dtype, copy=True)

    def norm(self, name: str, eps: float) -> LayerNorm:
        kind = OpaqueLayerNorm if self.runtime.precision == "int8" else LayerNorm
        return kind(self.tensor(f"{name}.weight"), self.tensor(f"{name}.bias"), eps)

    def linear(self, *names: str) -> Linear:
        """Fuses the named layers into one, whose output is theirs side by side."""
        weights = [self.raw(f"{name}.weight") for name in names]
        biases = [
            self.raw(f"{name}.bias") if f"{name}.bias" in self._readers else w.new_zeros(len(w))
            for name, w in zip(names, weights, strict=True)
        ]
        return self.make_linear(torch.cat(weights), torch.cat(biases))

    def make_linear(self, weight: Tensor, bias: Tensor) -> Linear:
        if self.runtime.precision == "int8":
            _trim_heap()
            return self.backend.int8_linear(weight, bias)
        return FloatLinear(weight, bias, self.runtime)

    def input_linear(self, weight: Tensor, bias: Tensor) -> Linear:
        """A layer that reads the media itself: cheap, and so never quantised."""
        return FloatLinear(weight, bias, self.runtime)


def _trim_heap() -> None:
    """Returns freed memory to the system.

    The floats of layers that have been quantised leave holes that glibc neither reuses nor
    gives back, and that would be nearly as large as the model.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
