"""Compiles the step for a CPU ahead of time, in a child process, while the eager step serves.

Compiling is mostly Python, so in the decoder's process it would take the GIL from the decode loop,
and leave the compiler's memory behind. The child is told only the shapes of the weights and caches,
and AOTInductor makes a library that takes them as arguments. It is kept for later starts.
"""

import contextlib
import fcntl
import hashlib
import io
import operator
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor
from torch._library.custom_ops import CustomOpDef

from decoder_svc.graphs import INDUCTOR_OPTIONS, Step
from decoder_svc.rows import Row
from decoder_svc.step import StepState, step
from model_runtime.devices import Runtime
from model_runtime.kernels.backends import choose_backend
from model_runtime.kernels.native import compiler
from model_runtime.machine import cache_folder

_HERE = Path(__file__).parent
_RUNNER_SOURCE = _HERE / "aot_runner.cpp"
# Requests come first, yet a server that is never idle still gets its compiled step.
_NICENESS = 5


class CompileError(Exception):
    pass


@dataclass(frozen=True)
class StepOutline:
    """A step's state without its numbers: all that the compiled code depends on."""

    runtime: Runtime
    head_dim: int
    threads: int
    pickled: bytes  # the StepState, with an index for each tensor and a name for each operator
    tensors: tuple[tuple[tuple[int, ...], tuple[int, ...], torch.dtype], ...]  # shape and stride

    def fill(self, tensors: Sequence[Tensor]) -> StepState:
        class Unpickler(pickle.Unpickler):
            def persistent_load(self, key: int | str) -> Any:
                return tensors[key] if isinstance(key, int) else operator.attrgetter(key)(torch.ops)

        state: StepState = Unpickler(io.BytesIO(self.pickled)).load()
        return state


def outline_step(state: StepState, threads: int) -> tuple[StepOutline, list[Tensor]]:
    """Returns the outline, and the tensors that were taken out of it."""
    tensors: list[Tensor] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | str | None:
            if isinstance(value, Tensor):
                tensors.append(value)
                return len(tensors) - 1
            if isinstance(value, CustomOpDef):
                value = value._opoverload
            return str(value) if isinstance(value, torch._ops.OpOverload) else None

    Pickler(file := io.BytesIO()).dump(state)
    shapes = tuple((tuple(each.shape), each.stride(), each.dtype) for each in tensors)
    model = state.model
    outline = StepOutline(
        model.runtime, model.spec.decoder.head_dim, threads, file.getvalue(), shapes
    )
    return outline, tensors


class AotCompiler:
    """Compiles one state's step. Make it on the decoder's thread, whose team size it takes."""

    def __init__(self, state: StepState) -> None:
        self.cancelled = threading.Event()
        self._outline, self._tensors = outline_step(state, torch.get_num_threads())
        self._folder = _step_folder(self._outline)
        self._child: subprocess.Popen[bytes] | None = None
        self._starting = threading.Lock()  # between starting the child and killing it

    @property
    def is_cached(self) -> bool:
        return (self._folder / "step.so").exists() and _runner_library().exists()

    def load(self) -> Step:
        """Returns the cached step, which is bound to this state."""
        library, runner = self._folder / "step.so", _runner_library()
        try:
            torch.classes.load_library(str(runner))
            run = torch.classes.slotstream_aot.Step(str(library), self._tensors).run
        except (OSError, RuntimeError):
            for damaged in (library, runner):
                damaged.unlink(missing_ok=True)  # So that the next start builds it again.
            raise
        return lambda _, inputs: run(inputs)

    def build(self) -> None:
        """Returns once the cache has the step. Of replicas that want the same one, one builds."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with (self._folder / "lock").open("wb") as lock:
            while not _try_lock(lock):
                if self.cancelled.wait(0.5):
                    raise CompileError("it was cancelled")
            if not self.is_cached:
                scratch = self._folder / "scratch"
                shutil.rmtree(scratch, ignore_errors=True)  # A killed compiler leaves half a file.
                scratch.mkdir()
                try:
                    self._run_child(scratch, lock)
                finally:
                    shutil.rmtree(scratch, ignore_errors=True)

    def cancel(self) -> None:
        """Kills the child, and the C++ compiler under it. Any thread may call this."""
        with self._starting:
            self.cancelled.set()
            if self._child and self._child.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self._child.pid, signal.SIGKILL)

    def _run_child(self, scratch: Path, lock: IO[bytes]) -> None:
        (scratch / "outline").write_bytes(pickle.dumps(self._outline))
        variables = dict.fromkeys(["TORCHINDUCTOR_CACHE_DIR", "TMPDIR"], str(scratch))
        variables["PYTHONPATH"] = os.pathsep.join(sys.path)
        command = ["nice", f"-n{_NICENESS}", sys.executable, "-P", "-c"]
        command += [f"import {__name__}; {__name__}.child_main()", str(scratch)]
        with self._starting:
            if self.cancelled.is_set():
                raise CompileError("it was cancelled")
            self._child = subprocess.Popen(
                command,
                env=os.environ | variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[lock.fileno()],  # An orphan keeps others out until it has ended.
                process_group=0,
            )
        with self._child as child:
            assert child.stdout is not None
            printed = child.stdout.read().decode(errors="replace").strip()
        if child.returncode:
            # The last exception's line, or how the child was killed.
            causes = [line for line in printed.splitlines() if "Error: " in line]
            cause = causes[-1] if causes else f"the compiler ended with status {child.returncode}"
            raise CompileError(f"{cause}\n{printed}")


def _try_lock(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _step_folder(outline: StepOutline) -> Path:
    packages = (_HERE, _HERE.with_name("model_runtime"), _HERE.with_name("cache_daemon"))
    sources = [path.read_bytes() for each in packages for path in sorted(each.rglob("*.py"))]
    processor = sorted(torch.cpu.get_capabilities().items())
    limit = torch.backends.cpu.get_cpu_capability()  # ATEN_CPU_CAPABILITY can lower it.
    return cache_folder() / f"step-{_digest(outline, sources, processor, limit)}"


def _runner_library() -> Path:
    return cache_folder() / f"aot-runner-{_digest(_RUNNER_SOURCE.read_bytes())}.so"


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr([torch.__version__, *parts]).encode()).hexdigest()[:16]


def child_main() -> None:
    """Builds what the cache lacks. Each result appears whole, by a rename, or not at all."""
    scratch = Path(sys.argv[1])
    threading.Thread(target=_end_with_parent, args=[scratch], daemon=True).start()
    if not (runner := _runner_library()).exists():
        _build_runner(scratch / runner.name).rename(runner)
    package = _build_step(pickle.loads((scratch / "outline").read_bytes()), scratch)
    # torch's own loader would unpack it again at each start, into a folder that a kill leaves.
    with zipfile.ZipFile(package) as archive:
        (library,) = (name for name in archive.namelist() if name.endswith(".so"))
        # The first lists the operators that the second calls.
        for suffix in (".json", ".so"):
            unpacked = Path(archive.extract(library.removesuffix(".so") + suffix, scratch))
            unpacked.rename(scratch.with_name(f"step{suffix}"))


def _end_with_parent(scratch: Path) -> None:
    os.read(sys.stdin.fileno(), 1)  # Nothing is ever written: it returns when the parent is gone.
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def _build_runner(library: Path) -> Path:
    root = Path(torch.__file__).parent
    command = [str(compiler()), "-std=c++20", "-shared", "-fPIC", f"-I{root}/include"]
    command += [str(_RUNNER_SOURCE), f"-L{root}/lib", "-lc10", "-ltorch_cpu", "-o", str(library)]
    subprocess.run(command, check=True)
    return library


def _build_step(outline: StepOutline, scratch: Path) -> str:
    """Returns the path of AOTInductor's package."""

    class Module(torch.nn.Module):
        def forward(self, inputs: Tensor, *tensors: Tensor) -> Tensor:
            return step(outline.fill(tensors), inputs)

    choose_backend(outline.runtime, outline.head_dim)  # It registers its operators.
    torch.set_num_threads(outline.threads)
    # Never written or read, so they take no memory.
    tensors = [torch.empty_strided(*layout, dtype=dtype) for *layout, dtype in outline.tensors]
    inputs = torch.zeros((len(Row._fields), 3), dtype=torch.int64)
    rows = {1: torch.export.Dim("rows", min=1)}
    program = torch.export.export(
        Module(), (inputs, *tensors), dynamic_shapes=(rows, (None,) * len(tensors))
    )
    # Precompiled headers would be used once, and take over 100 MB.
    options = INDUCTOR_OPTIONS | {"aot_inductor.precompile_headers": False}
    package = str(scratch / "step.pt2")
    torch._inductor.aoti_compile_and_package(
        program, package_path=package, inductor_configs=options
    )
    return package
