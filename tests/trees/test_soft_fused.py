import numpy as np
import pytest
import torch
import xgboost as xgb
from torch.testing import assert_close

from tests.data import as_categories, mixed_frame
from tests.triton_modes import compile_for_h100, needs_triton, run_apart
from torchhdr import TreeNetwork
from torchhdr.trees import soft_cpu, soft_fused


def make_trees(depth=3):
    frame, y = mixed_frame()
    frame = as_categories(frame)
    model = xgb.XGBRegressor(n_estimators=6, max_depth=depth, enable_categorical=True)
    model.fit(frame, y)
    network = TreeNetwork.from_model(model).soften(frame, sharpness=1.0, leaf_sharpness=1.0)
    for parameter in network.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return network.trees.layers, network.codes(network.encode(frame)).float()


def run(trees, columns, dropout):
    torch.manual_seed(0)
    columns = columns.clone().requires_grad_()
    leaves = trees(columns, dropout)
    direction = torch.randn(leaves.shape).to(leaves)
    return leaves, *torch.autograd.grad(leaves, [columns, *trees.parameters()], direction)


def compare(trees, x, n_inputs, n_rows, dropout):
    columns = x[: n_inputs * n_rows].reshape(n_inputs, n_rows, -1).mT.clone()
    columns[0, 0, 0] = torch.inf
    trees.fused = True
    fused = run(trees, columns, dropout)
    assert "_Leaves" in fused[0].grad_fn.name()
    trees.fused = False
    assert_close(fused, run(trees, columns, dropout), atol=2e-5, rtol=1e-4)


CASES = [(3, 1, 1, 0.3), (4, 1, 257, 0.0), (4, 1, 256, 0.3), (3, 3, 37, 0.3), (6, 3, 37, 0.0)]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_kernels_match_tensor_operations(case, device):
    compare(*(part.to(device) for part in make_trees(case[0])), *case[1:])


def check_triton_results():
    from torchhdr.trees import soft_cuda

    soft_fused.find_kernels = lambda *_: soft_cuda
    for depth, *case in CASES:
        torch.manual_seed(0)
        compare(*make_trees(depth), *case)


def check_triton_compiles():
    from torchhdr.trees import soft_cuda

    types = dict.fromkeys(["feature", "set_start", "window_start"], "*i64")
    types |= dict.fromkeys(["n_features", "trees_per_table", "n_rows"], "i32")
    sizes = soft_cuda._sizes(torch.empty(1, 1, 1), torch.empty(1, soft_cuda._MAX_UNITS, 1))
    constants = {name: value for name, value in sizes.items() if name.isupper()}
    for kernel in (soft_cuda._forward, soft_cuda._backward):
        compile_for_h100(kernel, types | {"kept_share": "fp32"}, constants, sizes["num_warps"])


@needs_triton
def test_interpreted_triton_kernels_match_tensor_operations():
    run_apart(check_triton_results, TRITON_INTERPRET="1")


@needs_triton
def test_triton_kernels_compile_for_a_gpu(tmp_path):
    run_apart(check_triton_compiles, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))


def test_tensor_operations_match_finite_differences():
    trees, x = make_trees()
    names, values = zip(*trees.double().named_parameters(), strict=True)

    def leaves(*weights):
        state = dict(zip(names, weights, strict=True))
        return torch.func.functional_call(trees, state, x[:20].T[None].double())

    assert torch.autograd.gradcheck(leaves, values, fast_mode=True)


def test_rational_tanh():
    x = np.linspace(-12, 12, 4001, dtype=np.float32)
    np.testing.assert_allclose([soft_cpu.tanh(v) for v in x], np.tanh(x.astype(float)), 0, 4e-7)
    assert np.isnan(soft_cpu.tanh(np.float32(np.nan)))
