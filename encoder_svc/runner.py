"""Runs a batch of windows through the encoder and into their slots. On a GPU, as one CUDA graph."""

import bisect
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cache_daemon.kv_cache import KVCache
from encoder_svc.layers import EncoderInput, EncoderModel, Pause, WindowShape, no_pause
from model_runtime.devices import Capture, CudaCapture, Launch, Runtime, slow_path
from model_runtime.kernels.selftest import SelfTestError

GPU_BATCH_SIZES = (1, 2, 4, 8, 16)
# Of the largest key or value. A window's place in its batch may change how it is rounded.
_TOLERANCE = 0.05


class _Inputs(NamedTuple):
    media: Tensor  # uint8 [windows, bytes]
    sizes: Tensor  # int64 [windows]: the bytes of each that are not padding
    slots: Tensor  # int64 [windows]


class EncoderRunner:
    """Starts eager, on one window at a time. That already fills a CPU."""

    def __init__(self, model: EncoderModel, kv_cache: KVCache, runtime: Runtime) -> None:
        self.model = model
        self.runtime = runtime
        self.mode = "eager"
        self.warnings: list[str] = []
        self._kv_cache = kv_cache
        self._batch_sizes: Sequence[int] = (1,)
        self._buckets: Sequence[int] = ()
        self._graphs: dict[tuple[int, ...], tuple[_Inputs, Launch]] = {}  # by the media's shape

    def measure(self, window: EncoderInput) -> WindowShape:
        """Windows of one size share a batch, so no window's padding depends on another's."""
        shape = self.model.measure(window)
        if not self._buckets:
            return shape
        size = self._buckets[bisect.bisect_left(self._buckets, shape.size)]
        return replace(shape, size=size, exact=shape.exact or size == self._buckets[-1])

    def batch_size(self, waiting: int) -> int:
        """Returns how many of so many windows of one size run at once."""
        return self._batch_sizes[bisect.bisect_right(self._batch_sizes, waiting) - 1]

    def launch(
        self, windows: Sequence[EncoderInput], slots: Sequence[int], pause: Pause = no_pause
    ) -> None:
        """Fills a cross slot from each window, as one batch. It does not wait for a GPU."""
        size = max(self.measure(window).size for window in windows)
        staged = self._stage([window.media for window in windows], size, slots)
        if graph := self._graphs.get(staged.media.shape):
            _replay(*graph, staged)
        else:
            self._run(self._to_device(staged), pause, padded=bool(staged.sizes.min() < size))

    def use_graphs(self, capture: Capture, batch_sizes: Sequence[int] = GPU_BATCH_SIZES) -> None:
        """Batches and pads from now on, and captures a graph for each shape that results."""
        self._batch_sizes, self._buckets = batch_sizes, self.model.buckets
        shapes = [(count, size) for count in batch_sizes for size in self._buckets]
        # Largest first, so that the smaller graphs fit in the memory that it leaves.
        shapes.sort(key=lambda shape: shape[0] * shape[1], reverse=True)
        media = torch.empty(shapes[0], dtype=torch.uint8, device=self.runtime.device).flatten()
        try:
            self._graphs = {
                (count, size): self._capture(capture, media[: count * size].view(count, size))
                for count, size in shapes
            }
        except torch.OutOfMemoryError:
            raise  # Eager batches would not fit either.
        except Exception as error:
            problem = "the encoder's graphs failed their self-test, so it is not captured"
            self.warnings.append(slow_path(problem, error))
        else:
            self.mode = "cuda-graphs"

    def _run(self, inputs: _Inputs, pause: Pause = no_pause, *, padded: bool = True) -> None:
        encoded = self.model.forward(inputs.media, inputs.sizes if padded else None, pause)
        self.model.write(encoded, inputs.slots)

    def _stage(self, media: Sequence[bytes], size: int, slots: Sequence[int]) -> _Inputs:
        pinned = self.runtime.is_cuda
        padded = torch.empty((len(media), size), dtype=torch.uint8, pin_memory=pinned)
        for row, data in zip(padded.numpy(), media, strict=True):
            row[: len(data)], row[len(data) :] = np.frombuffer(data, np.uint8), 0
        return _Inputs(padded, *torch.tensor([[*map(len, media)], [*slots]], pin_memory=pinned))

    def _to_device(self, staged: _Inputs) -> _Inputs:
        return _Inputs(*(x.to(self.runtime.device, non_blocking=True) for x in staged))

    def _capture(self, capture: Capture, media: Tensor) -> tuple[_Inputs, Launch]:
        """Captures on silence, then compares with the eager pass on other windows and slots."""
        count, size = media.shape
        scratch = self._kv_cache.scratch_cross
        # As float32 it is quiet noise, and as bytes it is an image.
        noise = np.random.default_rng(0).normal(0, 0.1, size // 4).astype(np.float32).tobytes()
        two = [noise[: size // 8 * 4], noise]
        sample = self._stage((two * count)[:count], size, ([scratch + 1, scratch] * count)[:count])
        written = self._kv_cache.cross_kv[:, :, scratch:, :, : self.model.spec.max_source_positions]

        written.zero_()
        self._run(self._to_device(sample))  # Libraries also set themselves up, outside the capture.
        expected = written.clone()
        sizes, slots = (torch.full((count,), n, device=media.device) for n in (size, scratch))
        inputs = _Inputs(media.zero_(), sizes, slots)
        launch = capture(partial(self._run, inputs))
        written.zero_()
        _replay(inputs, launch, sample)
        error = ((written - expected).abs().max() / expected.abs().max()).item()
        if not error <= _TOLERANCE:
            raise SelfTestError(
                f"with {count} windows it differs from the eager pass by {error:.0%}"
            )
        return inputs, launch


def _replay(inputs: _Inputs, launch: Launch, staged: _Inputs) -> None:
    for static, fresh in zip(inputs, staged, strict=True):
        static.copy_(fresh, non_blocking=True)
    launch()


def start_encoder_runner(model: EncoderModel, kv_cache: KVCache, runtime: Runtime) -> EncoderRunner:
    """Returns once it is warm."""
    runner = EncoderRunner(model, kv_cache, runtime)
    if runtime.is_cuda:
        runner.use_graphs(CudaCapture())
    else:
        runner.launch([model.blank()], [kv_cache.scratch_cross])
    runtime.synchronize()
    return runner
