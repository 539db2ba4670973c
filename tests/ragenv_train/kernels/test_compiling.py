"""Triton compiles each kernel for an A100 (sm_80) and an H100 (sm_90). That needs no GPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from tests.interpreter import MODULES

SHARED_BYTES = 64 << 10  # What a T4 has for one program. Newer cards have more.
OTHER_SHAPES = ["qwen3-1.7b", "gemma2-2b", "qwen2.5-3b-fp32"]


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    "shape",
    ["qwen2.5-0.5b", *(pytest.param(each, marks=pytest.mark.slow) for each in OTHER_SHAPES)],
)
def test_each_kernel_compiles_and_fits(capability, shape, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    command = [sys.executable, Path(__file__).with_name("compile_for.py"), str(capability), shape]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    kernels = [json.loads(line) for line in printed.splitlines()]

    # A module's kernels are its Triton functions that another does not call.
    defined = {
        name for module in MODULES for name, each in vars(module).items() if hasattr(each, "warmup")
    }
    assert {kernel["name"] for kernel in kernels} == defined - {"cache_at", "_invert"}
    for kernel in kernels:
        assert kernel["cubin_bytes"] and kernel["shared_bytes"] <= SHARED_BYTES
        assert not kernel["narrow_loads"], "A kernel reads one bf16 at a time."
        assert kernel["tensor_cores"] == (kernel["name"] == "_attend" and "fp32" not in shape)
