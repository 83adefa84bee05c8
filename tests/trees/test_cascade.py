import copy
import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.data import assert_equal_predictions, numeric_table
from tests.forests.models import as_cascade, stack_forests
from torchhdr import ForestMLP, TreeNetwork, init_mlp_
from torchhdr.core.fitted import to_json_tensor
from torchhdr.trees.dense_mlp import DenseMLP
from torchhdr.trees.forest import Cascade

X, Y = numeric_table()
MODELS, EXPECTED = stack_forests(X, Y, 3)
CASCADE = as_cascade(MODELS)


def make_mlp(n_layers=8, width=30):
    sizes = [4, *[width] * (n_layers - 1)]
    return nn.Sequential(*(m for size in sizes for m in (nn.Linear(size, width), nn.Tanh())))


def test_exact_network_and_its_sharp_limit_are_the_stacked_forests(device):
    assert all(4 in level.feature for level in CASCADE.levels[1:])
    network = TreeNetwork.from_model(CASCADE, device).half().float()
    assert network.levels[0].trees.value.dtype == torch.float64
    network = TreeNetwork.from_model(CASCADE, device)
    assert_equal_predictions(network.predict(X), EXPECTED[:, 0])
    network.soften(X, sharpness=1e9, leaf_sharpness=20)
    assert_equal_predictions(network.predict(X), EXPECTED[:, 0])


@pytest.mark.parametrize("soft", [False, True])
def test_every_trainable_parameter_gets_a_gradient_also_after_loading(soft):
    source, loaded = TreeNetwork.from_model(CASCADE), TreeNetwork()
    loaded.load_state_dict((source.soften(X) if soft else source).state_dict())
    for network in (source, loaded):
        network(torch.from_numpy(X)).square().sum().backward()
        assert all(p.requires_grad == (p.grad is not None) for p in network.parameters())
        assert network.levels[0].bias.requires_grad == soft


def test_state_saved_before_cascades_existed_still_loads():
    state = TreeNetwork.from_model(MODELS[0]).state_dict()
    settings = json.loads(bytes(state["_extra_state"].tolist()))
    del settings["n_earlier"], settings["columns"]["schema"]
    network = TreeNetwork.from_model(CASCADE)
    network.load_state_dict(state | {"_extra_state": to_json_tensor(settings)})
    assert_equal_predictions(network.predict(X), MODELS[0].predict(X))


@pytest.mark.parametrize("standardized", [False, True])
def test_last_initialized_layer_marks_the_leaves_of_the_last_level(standardized, device):
    x = torch.tensor((X - X.mean(0)) / X.std(0) if standardized else X, device=device)
    scaled, mlp = x if standardized else None, make_mlp().to(x)
    init_mlp_(mlp, CASCADE, X, sharpness=1e9, leaf_sharpness=20, scaled=scaled)
    active = (mlp(x)[:, :18] > 0).view(-1, 3, 6).cpu()
    assert (active.sum(2) == 1).all()
    leaves = MODELS[2].apply(np.column_stack([X, stack_forests(X, Y, 2)[1]]))
    for ours, theirs in zip(active.int().argmax(2).T.numpy(), leaves.T, strict=True):
        np.testing.assert_array_equal(ours[:, None] == ours, theirs[:, None] == theirs)


@pytest.mark.parametrize(
    ("mlp", "options", "message"),
    [
        (make_mlp(7), {}, "8 Linear layers"),
        (make_mlp(width=21), {}, r"19 \(splits and inputs\), 22 \(leaves and inputs\), 5 \(scores"),
        (make_mlp(), {"sharpness": torch.ones(4)}, "one number, or None"),
    ],
)
def test_unsuitable_mlp_is_refused_and_left_alone(mlp, options, message):
    before = copy.deepcopy(mlp.state_dict())
    with pytest.raises(ValueError, match=message):
        init_mlp_(mlp, CASCADE, X, **options)
    assert_close(mlp.state_dict(), before, atol=0, rtol=0)


def test_dense_network_takes_a_fitted_cascade_and_the_ensemble_says_that_it_cannot():
    x, y = torch.from_numpy(X), torch.from_numpy(Y)
    assert len(DenseMLP.from_data(x, y, task="regression", forest=CASCADE, width=32).layers) == 10
    with pytest.raises(ValueError, match="cascade has 3 levels"):
        ForestMLP.from_data(x, y, task="regression", forest=CASCADE)


def test_levels_must_fit_together():
    with pytest.raises(ValueError, match=r"read \[4, 4\] columns"):
        Cascade(CASCADE.levels[:1] * 2)
