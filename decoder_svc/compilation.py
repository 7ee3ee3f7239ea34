"""Compiles the step, for one row and for any larger number, and counts the compilations."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from decoder_svc.step import Decoder, step
from model_runtime.native import cache_folder

Step = Callable[[Decoder, Tensor], Tensor]

_INDUCTOR = {
    # More would mean a pool of processes, which stays and holds memory.
    "compile_threads": 1,
    # Checks in Python, around each of a step's many small kernels.
    "size_asserts": False,
    "alignment_asserts": False,
}


def keep_compiled_code() -> None:
    """Call it before any custom operator runs: torch then settles on a folder under /tmp."""
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "inductor"))


class CompiledStep:
    """For one decoder only. Call it first with several rows."""

    def __init__(self) -> None:
        self.compilations = 0
        options: dict[str, Any] = {"guard_filter_fn": _keep_input_guards}
        self._step = torch.compile(
            step, backend=self._compile, fullgraph=True, dynamic=False, options=options
        )

    def __call__(self, decoder: Decoder, inputs: Tensor) -> Tensor:
        if not self.compilations:
            torch._dynamo.maybe_mark_dynamic(inputs, 1)
        return self._step(decoder, inputs)

    def _compile(self, graph: torch.fx.GraphModule, inputs: list[Any], **_: object) -> Any:
        from torch._inductor.compile_fx import compile_fx  # Seconds to import.

        self.compilations += 1
        return compile_fx(graph, inputs, config_patches=_INDUCTOR)


def _keep_input_guards(guards: list[Any]) -> list[bool]:
    # The decoder is frozen, and checking each of its tensors again would be a tenth of a step.
    return [guard.name == "inputs" or guard.guard_type == "SHAPE_ENV" for guard in guards]
