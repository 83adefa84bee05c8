"""The Triton kernel without a GPU."""

import torch

from tests.transport.oracle import CASES, clouds, converged
from tests.triton_modes import compile_for_h100, needs_triton, run_apart

pytestmark = needs_triton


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
    from torchhdr.transport import fused

    types = {"n_x": "i32", "n_y": "i32", "epsilon": "fp32", "tolerance": "fp32", "limit": "i32"}
    compile_for_h100(fused._solve_term, types, {"N_COLUMNS": 40, "SIZE": 128}, num_warps=8)


def test_interpreted_kernel_matches_plain_sinkhorn():
    run_apart(check_results, TRITON_INTERPRET="1")


def test_kernel_compiles_for_a_gpu(tmp_path):
    run_apart(check_compiles, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
