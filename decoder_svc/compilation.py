"""Compiles the step once for every batch size, and counts how often the compiler runs."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental import _config as shape_config

from decoder_svc.step import Decoder, step
from model_runtime.native import cache_folder

Step = Callable[[Decoder, Tensor], Tensor]


class CompiledStep:
    def __init__(self) -> None:
        # torch's own default is under /tmp, which a reboot empties.
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "inductor"))
        self.compilations = 0
        self._step = torch.compile(step, backend=self._compile, fullgraph=True, dynamic=False)

    def __call__(self, decoder: Decoder, inputs: Tensor) -> Tensor:
        """The first call compiles, and must have more than one row."""
        if self.compilations:
            return self._step(decoder, inputs)
        torch._dynamo.mark_dynamic(inputs, 1)
        # Otherwise a single row would get a graph of its own, and double the time to start.
        with shape_config.patch(backed_size_oblivious=True):
            return self._step(decoder, inputs)

    def _compile(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        from torch._inductor.compile_fx import compile_fx  # Seconds to import.

        self.compilations += 1
        # More threads would mean a pool of processes, which stays and holds memory.
        return compile_fx(graph, inputs, config_patches={"compile_threads": 1})
