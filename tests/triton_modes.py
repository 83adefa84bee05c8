"""Triton kernels without a GPU. Triton reads its mode at import, so each runs in a process."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


def run_apart(function, **environment):
    result = subprocess.run(
        [sys.executable, "-c", f"from {function.__module__} import {function.__name__} as f; f()"],
        cwd=Path(__file__).parents[1],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr[-3000:]


def compile_for_h100(kernel, types, constants, num_warps):
    """Arguments that have no type or constant here are pointers to float32."""
    import triton
    from triton.backends.compiler import GPUTarget

    types = dict.fromkeys(kernel.arg_names, "*fp32") | types | dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(kernel, {n: types[n] for n in kernel.arg_names}, constants)
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": num_warps})
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared <= 99 * 1024  # what consumer GPUs allow a program
