import lightgbm as lgb
import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

from tests.trees.test_ensembles import TARGETS, X, build
from torchhdr.trees import forest_mlp


def hard_rows(network):
    """Give known rows, then cells on knots, beyond the range, unknown as levels, and missing."""
    largest = torch.finfo(torch.float32).max
    values = [
        0,
        -0.5,
        -1,
        0.5,
        1e-40,
        99,
        1e30,
        largest,
        -largest,
        torch.inf,
        -torch.inf,
        torch.nan,
    ]
    return torch.cat(
        [X, network.scaler.knots.T, torch.tensor(values)[:, None].expand(-1, X.shape[1])]
    )


@pytest.mark.parametrize("source", ["xgboost", "random_forest", "lightgbm"])
@pytest.mark.parametrize("n_tables", [1, 4])
def test_kernel_matches_tensor_operations(source, n_tables, monkeypatch):
    if source == "lightgbm":  # whose levels are ranges
        source = lgb.LGBMRegressor(n_estimators=8, num_leaves=8, min_data_per_group=5, verbose=-1)
        source.fit(X.numpy(), TARGETS["regression"].numpy(), categorical_feature=[1, 2])
    network = build(forest=source)
    rows = hard_rows(network)
    x = torch.stack([rows.roll(shift, 0) for shift in range(n_tables)], 1).transpose(0, 1)
    plain = network._read_rows(x)
    monkeypatch.delattr(forest_mlp.QuantileScaler, "forward")
    with torch.no_grad():
        assert_close(network._read_rows(x), plain, equal_nan=True)


def test_gradients_still_reach_the_rows():
    network, rows = build().eval(), X[:20].nan_to_num().requires_grad_()
    outputs = network.outputs(rows)
    assert torch.autograd.grad(outputs.sum(), rows)[0][:, 0].abs().min() > 0
    assert_close(network.predict(rows), outputs)


def test_forward_derivatives_are_right_without_gradients():
    network, rows = build().eval(), X[:5].nan_to_num().requires_grad_()
    expected = torch.autograd.grad(network.outputs(rows).sum(), rows)[0].sum(1)
    with torch.no_grad(), forward_ad.dual_level():
        outputs = network.outputs(forward_ad.make_dual(rows, torch.ones_like(rows)))
        assert_close(forward_ad.unpack_dual(outputs).tangent, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["inputs.numeric", "inputs.with_holes", "codes.categorical"])
def test_a_damaged_index_is_refused(name):
    network = build()
    network.get_buffer(name)[0] = X.shape[1]
    with pytest.raises(IndexError):
        network.predict(X)
