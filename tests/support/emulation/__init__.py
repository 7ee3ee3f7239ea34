"""Runs the kernels of an instruction set that this processor lacks: SIMDe for x86, QEMU for Arm."""

import contextlib
import os
import struct
import subprocess
from pathlib import Path

import pytest
import torch

from model_runtime.kernels import native
from tests.support.command import program

_HERE = Path(__file__).parent
_DTYPES = [torch.float32, torch.float16, torch.int8, torch.uint8, torch.int64]  # as in host.h


def build_driver(isa, folder, emulate_x86=True):
    """Returns the command that runs it. Arm's is built with its real flags."""
    driver, flags = folder / "driver", native.flags(isa)
    if isa == "neon":
        compiler, launcher = (
            [program("aarch64-linux-gnu-g++"), "-static"],
            [program("qemu-aarch64")],
        )
    else:
        compiler, launcher = [program("g++")], []
        if emulate_x86:
            if not (Path("/usr/include/simde").exists() or os.environ.get("CI")):
                pytest.skip("libsimde-dev is not installed")
            flags = [flag for flag in flags if not flag.startswith(("-mavx", "-O"))]
            flags += ["-mavx2", "-Og", "-Wno-psabi", "-DUNROLL=", "-isystem", _HERE]
    subprocess.run([*compiler, *flags, _HERE / "driver.cpp", "-o", driver], check=True)
    return [*launcher, driver]


@contextlib.contextmanager
def emulated_operators(isa, folder):
    command = build_driver(isa, folder)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield Operators(process)


def _operator(method):
    """Lets it be called as torch's are, by way of `.default`."""

    def bind(self):
        def call(*arguments):
            return method(self, *arguments)

        call.default = call
        return call

    return property(bind)


class Operators:
    """Does for driver.cpp what torch.cpp does in the product: it allocates the results."""

    def __init__(self, process):
        self._process = process
        self._layout = tuple(map(int, process.stdout.readline().split()))

    def layout(self):
        return self._layout

    @_operator
    def pack(self, *arguments):
        self._call("pack", *arguments)

    @_operator
    def linear(self, x, packed, outputs, *rest):
        return self._call("linear", x, packed, *rest, torch.empty(len(x), outputs))

    @_operator
    def quantize_rows(self, x, *norm):
        quantised = torch.empty(len(x), x.shape[1] + -x.shape[1] % 64, dtype=torch.uint8)
        return quantised, self._call("quantize_rows", x, *norm, quantised, torch.empty(len(x)))

    @_operator
    def finish_rows(self, *arguments):
        self._call("finish_rows", *arguments)

    @_operator
    def pack_tail(self, *arguments):
        self._call("pack_tail", *arguments)

    @_operator
    def window_attention(self, queries, *rest):
        return self._call("window_attention", queries, *rest, torch.empty(queries.shape))

    @_operator
    def store(self, *arguments):
        self._call("store", *arguments)

    @_operator
    def attend(self, queries, *rest):
        return self._call("attend", queries, *rest[:-1], torch.empty(queries.shape))

    def _call(self, name, *arguments):
        """Updates the tensors in place, and returns the last argument."""
        message, spans = [f"{name}\n".encode()], []
        for x in arguments:
            if isinstance(x, int | float):
                message.append(struct.pack("q" if isinstance(x, int) else "d", x))
            elif x is None:
                message.append(bytes(8 * 16))
            else:
                spans.append(span := _span(x))
                spare = [0] * (6 - x.dim())
                view = 0, _DTYPES.index(x.dtype), x.dim(), *x.shape, *spare, *x.stride(), *spare
                message += [struct.pack("16q", *view, span.nbytes), span.tobytes()]
        self._process.stdin.write(b"".join(message))
        self._process.stdin.flush()
        if (answer := self._process.stdout.readline()) != b"\n":
            raise RuntimeError(answer.decode() or "the driver crashed")
        for span in spans:
            assert self._process.stdout.readinto(span) == span.nbytes
        return arguments[-1]


def _span(x):
    """The memory from a tensor's first element to its last."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.as_strided([last + 1 if x.numel() else 0], [1]).numpy()
