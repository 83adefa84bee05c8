"""The Triton kernel without a GPU. Triton reads its mode at import, so each runs in a process."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.transport.oracle import CASES, clouds, converged

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


def run_apart(function, **environment):
    code = f"from tests.transport.test_fused import {function.__name__} as f; f()"
    result = subprocess.run(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr[-3000:]


def check_results():
    from torchhdr.transport import cpu, fused

    for n, m, d, epsilon in CASES:
        x, y = clouds(n, m, d)
        result = fused.solve(x.float(), y.float(), epsilon, 1e-3, 1000)
        assert (result.marginal_error <= 1e-3).all()
        for ours, exact in zip(result, converged(x, y, epsilon), strict=False):
            assert (ours - exact).norm() <= 5e-3 * exact.norm(), (n, m, d)

    x, y = (cloud.float() for cloud in clouds(30, 30, 4))
    cold = [solver.solve(x, y, 1e-3, 1e-3, 300).divergence for solver in (fused, cpu)]
    torch.testing.assert_close(*cold, atol=1e-3, rtol=0)
    x[0, 0, 0] = torch.nan
    assert fused.solve(x, y, 0.5, 1e-3, 1000).divergence.isfinite().tolist() == [False, True]


def check_compiles():
    import triton
    from triton.backends.compiler import GPUTarget

    from torchhdr.transport import fused

    kernel = fused._solve_term
    types = ["*fp32"] * 4 + ["i32", "i32", "fp32", "fp32", "i32", "constexpr", "constexpr"]
    signature = dict(zip(kernel.arg_names, types, strict=True))
    source = triton.compiler.ASTSource(kernel, signature, {"N_COLUMNS": 40, "SIZE": 128})
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 8})
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared <= 99 * 1024  # what consumer GPUs allow a program


def test_interpreted_kernel_matches_plain_sinkhorn():
    run_apart(check_results, TRITON_INTERPRET="1")


def test_kernel_compiles_for_a_gpu(tmp_path):
    run_apart(check_compiles, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
