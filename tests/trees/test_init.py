import copy

import numpy as np
import pytest
import torch
import xgboost as xgb
from sklearn.ensemble import RandomForestRegressor
from torch import nn

from tests.data import as_categories, mixed_frame, numeric_table
from torchhdr import init_mlp_

X, Y = numeric_table()
FOREST = RandomForestRegressor(5, max_leaf_nodes=7, random_state=0).fit(X, Y)


def make_mlp(first=40, second=50, n_features=4, activation=nn.Tanh):
    layers = [nn.Linear(n_features, first), activation(), nn.Linear(first, second), activation()]
    return nn.Sequential(*layers, nn.Linear(second, 1))


@pytest.mark.parametrize("standardized", [False, True])
def test_second_layer_marks_the_leaves_that_the_forest_reaches(standardized, device):
    x = torch.tensor((X - X.mean(0)) / X.std(0) if standardized else X, device=device)
    mlp = make_mlp().to(x)
    init_mlp_(mlp, FOREST, X, sharpness=1e9, scaled=x if standardized else None)
    active = (mlp[:4](x)[:, :35] > 0).view(-1, 5, 7).cpu()
    assert (active.sum(2) == 1).all()
    for ours, theirs in zip(active.int().argmax(2).T.numpy(), FOREST.apply(X).T, strict=True):
        np.testing.assert_array_equal(ours[:, None] == ours, theirs[:, None] == theirs)


def test_spare_units_and_deeper_layers_are_kept_and_everything_trains():
    mlp = make_mlp()
    before = copy.deepcopy(mlp)
    x = torch.tensor((X - X.mean(0)) / X.std(0)).float()
    assert init_mlp_(mlp, FOREST, X, scaled=x) is mlp
    assert (mlp[0].weight[:30] != 0).sum(1).tolist() == [1] * 30
    assert not mlp[2].weight[:35, 30:].any()
    assert torch.equal(mlp[0].weight[30:], before[0].weight[30:])
    assert torch.equal(mlp[2].weight[35:], before[2].weight[35:])
    assert torch.equal(mlp[4].weight, before[4].weight)
    mlp(x).square().sum().backward()
    assert all(parameter.grad.all() for parameter in mlp.parameters())


@pytest.mark.parametrize(
    ("mlp", "message"),
    [
        (make_mlp(29, 35), r"at least 30 \(splits\) and 35 \(leaves\)"),
        (make_mlp(30, 34), r"at least 30 \(splits\) and 35 \(leaves\)"),
        (make_mlp(n_features=5), "takes 5 features"),
        (make_mlp(activation=nn.ReLU), "found ReLU"),
        (nn.Linear(4, 50), "two Linear layers"),
    ],
)
def test_unsuitable_mlp_is_refused_and_left_alone(mlp, message):
    before = copy.deepcopy(mlp.state_dict())
    with pytest.raises(ValueError, match=message):
        init_mlp_(mlp, FOREST, X)
    torch.testing.assert_close(mlp.state_dict(), before, atol=0, rtol=0)


def test_holes_and_category_sets_point_to_tree_network():
    with pytest.raises(ValueError, match=r"missing values.*TreeNetwork"):
        init_mlp_(make_mlp(), FOREST, numeric_table(missing=0.1)[0])
    with pytest.raises(ValueError, match=r"missing values.*TreeNetwork"):
        init_mlp_(make_mlp(), xgb.XGBRegressor(n_estimators=1, missing=0).fit(X, Y), X)
    frame, y = mixed_frame()
    frame = as_categories(frame.ffill().bfill())
    model = xgb.XGBRegressor(n_estimators=1, enable_categorical=True).fit(frame, y)
    with pytest.raises(ValueError, match=r"category sets.*TreeNetwork"):
        init_mlp_(make_mlp(n_features=3), model, frame)
