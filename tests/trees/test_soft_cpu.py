import numpy as np
import pytest
import torch
import xgboost as xgb
from torch.testing import assert_close

from tests.data import as_categories, mixed_frame
from torchhdr import TreeNetwork
from torchhdr.trees import soft_cpu


@pytest.fixture
def trees_and_rows():
    frame, y = mixed_frame()
    frame = as_categories(frame)
    model = xgb.XGBRegressor(n_estimators=6, max_depth=3, enable_categorical=True).fit(frame, y)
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


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize(("n_inputs", "n_rows"), [(1, 1), (1, 257), (3, 37)])
def test_kernel_matches_tensor_operations(trees_and_rows, n_inputs, n_rows, dropout):
    trees, x = trees_and_rows
    columns = x[: n_inputs * n_rows].reshape(n_inputs, n_rows, -1).mT
    fused = run(trees, columns, dropout)
    assert "_Leaves" in fused[0].grad_fn.name()
    trees.fused = False
    assert_close(fused, run(trees, columns, dropout), atol=2e-5, rtol=1e-4)


def test_tensor_operations_match_finite_differences(trees_and_rows):
    trees, x = trees_and_rows
    names, values = zip(*trees.double().named_parameters(), strict=True)

    def leaves(*weights):
        state = dict(zip(names, weights, strict=True))
        return torch.func.functional_call(trees, state, x[:20].T[None].double())

    assert torch.autograd.gradcheck(leaves, values, fast_mode=True)


def test_rational_tanh():
    x = np.linspace(-12, 12, 4001, dtype=np.float32)
    np.testing.assert_allclose([soft_cpu.tanh(v) for v in x], np.tanh(x.astype(float)), 0, 4e-7)
    assert np.isnan(soft_cpu.tanh(np.float32(np.nan)))
