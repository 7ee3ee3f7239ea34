"""The Triton kernels, in Triton's interpreter and through its compiler. Neither needs a GPU."""

import os
import subprocess
import sys

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from model_runtime.kernels import triton_attention as triton_kernels
from tests.support.attention import assert_attends_by_slot, triton_backend

pytestmark = pytest.mark.cuda_check


def check_in_the_interpreter():
    for sizes in (
        {"rows": 3, "heads": 2, "length": 300, "dtype": torch.float32},  # keys split in three
        {"rows": 2, "heads": 2, "length": 100, "dtype": torch.float16},  # not split
        {"rows": 2, "heads": 1, "length": 150, "dtype": torch.float32, "head_dim": 96},
    ):
        assert_attends_by_slot(triton_backend(), **sizes)
    print("agrees")


def test_the_kernels_attend_by_slot_in_the_interpreter(pytestconfig):
    # Triton chooses the interpreter when it is imported, so this takes a process of its own.
    code = "from tests.cuda_check.test_triton import *; check_in_the_interpreter()"
    result = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert result.stdout.strip() == "agrees", result.stderr


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("name", "dtype", "absent"),
    [
        ("store_kernel", "fp16", ()),
        ("attend_kernel", "fp16", ()),
        ("attend_kernel", "bf16", ("log_totals",)),
        ("merge_kernel", "bf16", ()),
    ],
)
def test_the_kernels_compile(name, dtype, absent, capability, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = getattr(triton_kernels, name)
    values = {"HEAD_DIM": 64, "WIDTH": 64, "BLOCK": triton_kernels.KEYS_PER_BLOCK, "PARTS": 16}
    values |= dict.fromkeys(absent)
    types = dict.fromkeys(
        ["queries", "keys", "values", "key_cache", "value_cache", "out"], f"*{dtype}"
    )
    types |= {
        "slots": "*i64",
        "positions": "*i64",
        "lengths": "*i64",
        "partials": "*fp32",
        "log_totals": "*fp32",
    }
    types |= {"scale": "fp32"} | dict.fromkeys(values, "constexpr")
    source = ASTSource(
        kernel,
        {argument: types.get(argument, "i32") for argument in kernel.arg_names},
        {argument: values[argument] for argument in kernel.arg_names if argument in values},
    )
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
    assert f".target sm_{capability}" in compiled.asm["ptx"]
    assert compiled.asm["cubin"].startswith(b"\x7fELF")
