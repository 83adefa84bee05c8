import copy
import io
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import safetensors.torch
import torch
import xgboost as xgb
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.tree import DecisionTreeRegressor
from torch import nn
from torch.testing import assert_close

from tests.data import (
    as_categories,
    assert_equal_predictions,
    classes,
    hard_rows,
    mixed_frame,
    numeric_table,
)
from torchhdr import TreeNetwork
from torchhdr.trees.readers import read_forest

X, Y = numeric_table(missing=0.1)
FRAME, FRAME_Y = mixed_frame()
FRAME = as_categories(FRAME)


@pytest.fixture(scope="module")
def model():
    options = {"n_estimators": 10, "max_depth": 4, "enable_categorical": True}
    return xgb.XGBClassifier(**options).fit(FRAME, classes(FRAME_Y, 3))


@pytest.fixture(params=["exact", "soft"])
def network(request, model):
    network = TreeNetwork.from_model(model)
    return network.soften(FRAME) if request.param == "soft" else network


def test_builds_and_predicts_on_the_requested_device(model, device):
    network = TreeNetwork.from_model(model, device=device)
    assert_equal_predictions(network.predict(FRAME), model.predict_proba(FRAME))
    network.soften(FRAME, sharpness=1e8, leaf_sharpness=20)
    assert {t.device.type for t in (*network.parameters(), *network.buffers())} == {device.type}
    assert_equal_predictions(network.predict(FRAME), model.predict_proba(FRAME))


def test_forward_never_reads_a_value(network):
    x = network.encode(FRAME).to("meta")
    assert network.to("meta")(x).shape == (len(FRAME), 3)


def test_large_targets_survive_float16_autocast():
    model = xgb.XGBRegressor(n_estimators=5, max_depth=3).fit(X, 1e6 * Y)
    network = TreeNetwork.from_model(model).soften(X)
    expected = network.predict(X)
    with torch.autocast("cpu", torch.float16):
        torch.testing.assert_close(network.predict(X), expected, rtol=0, atol=1e4)


def test_sharp_limit_of_vector_leaves_is_the_source():
    model = RandomForestClassifier(5, random_state=0).fit(X, classes(Y, 3))
    network = TreeNetwork.from_model(model).soften(X, sharpness=1e9, leaf_sharpness=20)
    assert_equal_predictions(network.predict(X), model.predict_proba(X))


def test_default_softening_stays_near_the_source_in_any_units():
    model = xgb.XGBRegressor(n_estimators=30, max_depth=4).fit(X, Y)
    error = TreeNetwork.from_model(model).soften(X).predict(X).numpy() - model.predict(X)
    assert error.var() < 0.03 * Y.var()


def test_soft_stump_matches_its_closed_form():
    x = np.array([[0.0], [1.0], [3.0], [4.0]])
    stump = xgb.XGBRegressor(n_estimators=1, max_depth=1, learning_rate=1, reg_lambda=0)
    network = TreeNetwork.from_model(stump.fit(x, [0, 0, 1, 1])).soften(x, leaf_sharpness=2)
    # XGBoost splits at the data value 3; the soft split sits at 2, with slope 4 / (4 - 0).
    query = torch.linspace(-1, 5, 13)
    assert_close(network.predict(query[:, None]), (1 + torch.tanh(2 * torch.tanh(query - 2))) / 2)


def test_soft_network_trains_with_holes_levels_and_extreme_values(model):
    network = TreeNetwork.from_model(model).soften(FRAME)
    x, y = network.encode(FRAME).float(), torch.from_numpy(classes(FRAME_Y, 3))
    x[0], x[1], x[2], x[3] = torch.nan, torch.inf, -torch.inf, 1e30
    x.requires_grad_()
    optimizer, losses = torch.optim.Adam(network.parameters(), 0.01), []
    for _ in range(20):
        optimizer.zero_grad()
        losses.append(nn.functional.cross_entropy(network(x), y))
        losses[-1].backward()
        optimizer.step()
    for tensor in (x, *network.parameters()):
        assert tensor.grad.isfinite().all()
        assert tensor.grad.any()
    assert losses[-1] < 0.7 * losses[0]


def test_state_dict_loads_into_an_empty_network(network):
    file = io.BytesIO()
    torch.save(nn.Sequential(network).state_dict(), file)
    file.seek(0)
    nested, plain = nn.Sequential(TreeNetwork()), TreeNetwork()
    nested.load_state_dict(torch.load(file, weights_only=True))
    plain.load_state_dict(safetensors.torch.load(safetensors.torch.save(network.state_dict())))
    for other in (nested[0], plain, copy.deepcopy(network)):
        assert torch.equal(other.predict(FRAME), network.predict(FRAME))


def test_exports_with_any_batch_size(network):
    x = network.encode(FRAME)
    program = torch.export.export(network, (x[:9],), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    assert_close(program.module()(x), network(x), atol=1e-4, rtol=0)


def test_shapes(network):
    x = network.encode(FRAME)
    assert_close(network(x.view(20, 20, 3)), network(x).view(20, 20, 3))
    assert_close(network.predict(x[7]), network.predict(x)[7])
    assert network.predict(x[:0]).shape == (0, 3)
    with pytest.raises(ValueError, match="must have 3 columns"):
        network(x[:, :2])


def test_reads_polars_and_names_an_absent_column(network):
    assert torch.equal(network.predict(pl.from_pandas(mixed_frame()[0])), network.predict(FRAME))
    with pytest.raises(ValueError, match=r"lacks \['wood'\]"):
        network.predict(FRAME.drop(columns="wood"))


def test_casts_and_autocast_leave_routing_exact():
    model, rows = xgb.XGBRegressor(n_estimators=10).fit(X, Y), hard_rows(X)
    network = TreeNetwork.from_model(model).double().float()
    with torch.autocast("cpu", torch.bfloat16):
        assert_equal_predictions(network.predict(rows), model.predict(rows))


def test_training_leaves_the_source_as_it_was():
    model = DecisionTreeRegressor().fit(X, Y)
    before = model.predict(X)
    for parameter in TreeNetwork.from_model(model).parameters():
        parameter.data.zero_()
    np.testing.assert_array_equal(model.predict(X), before)


def test_grown_forest_takes_memory_by_the_node_and_refuses_to_soften():
    x, y = numeric_table(8000)
    model = RandomForestRegressor(8, random_state=0).fit(x, y)
    network = TreeNetwork.from_model(model)
    n_nodes = sum(tree.tree_.node_count for tree in model.estimators_)
    assert sum(t.nbytes for t in network.state_dict().values()) < 32 * n_nodes
    with pytest.raises(ValueError, match=r"too large to soften.*at most 4096 leaves"):
        network.soften(x)
    assert_equal_predictions(network.predict(x), model.predict(x))


@pytest.mark.parametrize("sharpness", [0.0, -1.0, torch.inf, torch.ones(2)])
def test_bad_sharpness_is_refused(model, sharpness):
    network = TreeNetwork.from_model(model)
    with pytest.raises(ValueError, match="sharpness must be"):
        network.soften(FRAME, sharpness=sharpness)
    assert not network.is_soft


def test_any_object_that_gives_a_forest_converts(model):
    wrapper = SimpleNamespace(to_forest=lambda: read_forest(model))
    network = TreeNetwork.from_model(wrapper)
    assert_equal_predictions(network.predict(FRAME), model.predict_proba(FRAME))
