import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.datasets import make_friedman1
from sklearn.ensemble import RandomForestRegressor
from torch import nn

from tests.data import assert_equal_predictions, classes, mixed_frame, numeric_table
from torchhdr import DeepForestClassifier, DeepForestRegressor, TreeNetwork
from torchhdr.forests import deep
from torchhdr.tables.infer import infer_schema
from torchhdr.trees.dense_mlp import DenseMLP


@pytest.fixture
def grown(monkeypatch):
    """The scikit-learn forests that get fitted, each with its training inputs."""
    calls, fit_and_read = [], deep.fit_and_read

    def record(model, x, y, weight):
        calls.append((model.set_params(oob_score=True), x))
        return fit_and_read(model, x, y, weight)

    monkeypatch.setattr(deep, "fit_and_read", record)
    return calls


@pytest.mark.parametrize("classify", [False, True])
def test_cascade_is_scikit_learns_forests_fed_out_of_bag(classify, grown):
    x, y = numeric_table(700, missing=0.05)
    y, new = classes(y, 3) if classify else y, numeric_table(missing=0.05, seed=1)[0]
    cls = DeepForestClassifier if classify else DeepForestRegressor
    model = cls(n_estimators=30, max_depth=4, max_levels=2).fit(x, y)
    assert model.n_levels_ == 2
    first, second = [[forest for forest, _ in grown[i : i + 2]] for i in (0, 2)]

    def out_of_bag(forest):
        return forest.oob_decision_function_ if classify else forest.oob_prediction_

    def outputs(forest, rows):
        return forest.predict_proba(rows) if classify else forest.predict(rows)

    assert_allclose(grown[2][1], np.column_stack([x, *map(out_of_bag, first)]), atol=1e-12)
    truth = np.eye(3)[y] if classify else (y - y.mean()) / y.std()
    a, b = map(out_of_bag, second)
    share = np.linalg.lstsq((a - b).reshape(-1, 1), (truth - b).ravel())[0].clip(0, 1)
    assert model.oob_errors_[1] == pytest.approx(np.square(b + share * (a - b) - truth).sum() / 700)

    inputs = np.column_stack([new, *(outputs(forest, new) for forest in first)])
    expected = share * outputs(second[0], inputs) + (1 - share) * outputs(second[1], inputs)
    expected = expected if classify else y.mean() + y.std() * expected
    assert_allclose(outputs(model, new), expected, atol=1e-12)
    assert_equal_predictions(TreeNetwork.from_model(model).predict(new), expected)


def test_is_cut_at_its_best_level_and_beats_one_forest():
    x, y = make_friedman1(1100, n_features=6, noise=0.5, random_state=0)
    model = DeepForestRegressor(n_estimators=25, max_levels=9).fit(x[:500], y[:500])
    assert 2 <= model.n_levels_ == np.argmin(model.oob_errors_) + 1 == len(model.oob_errors_) - 1
    forest = RandomForestRegressor(50, random_state=0).fit(x[:500], y[:500])
    assert model.score(x[500:], y[500:]) > forest.score(x[500:], y[500:])


def test_row_that_every_tree_saw_gets_the_prior():
    x, y = numeric_table(50)
    model = RandomForestRegressor(2, random_state=0)
    _, outputs = deep._grow(model, x, y[:, None], y[:, None], None)
    assert_allclose(outputs[np.intersect1d(*model.estimators_samples_)], y.mean())


@pytest.mark.parametrize("task", ["regression", "binary", "multiclass"])
def test_dense_network_starts_from_a_cascade_trains_and_reloads(task, device):
    frame, y = mixed_frame()
    x = torch.from_numpy(infer_schema(frame, ["plot"]).encode_finite(frame)).to(device)
    # The fourth class has no row.
    y = torch.tensor(y if task == "regression" else classes(y, 2 if task == "binary" else 3))
    y, options = y.to(device), {"categorical": [1, 2], "n_classes": 4, "width": 128, "depth": 2}
    network = DenseMLP.from_data(x[:300], y[:300], task=task, forest=deep.grow_cascade, **options)
    assert len(network.layers) == 7
    optimizer = torch.optim.AdamW(network.parameter_groups(1e-3))
    for _ in range(40):
        optimizer.zero_grad()
        network.loss(x[:300], y[:300]).backward()
        optimizer.step()
    prediction = network.predict(x[300:])
    if task == "regression":
        assert (prediction - y[300:]).square().mean() < 0.3 * y.var()
    else:
        assert (prediction.argmax(1) == y[300:]).float().mean() > 0.75
    outer = nn.Sequential(DenseMLP()).to(device)
    outer.load_state_dict(nn.Sequential(network).state_dict())
    assert torch.equal(outer[0].predict(x[300:]), prediction)


def test_width_too_small_for_a_level_is_refused():
    x, y = map(torch.tensor, numeric_table(50))
    with pytest.raises(ValueError, match="Raise width or n_trees, or lower depth"):
        DenseMLP.from_data(x, y, task="regression", forest=deep.grow_cascade, width=40)


def test_the_cascade_does_not_depend_on_the_unit_of_a_column():
    x = np.random.default_rng(0).normal(size=(200, 3))
    model = DeepForestRegressor(n_estimators=10)
    expected = model.fit(x, x[:, 0]).predict(x)
    assert_allclose(model.fit(x * 2.0**-40, x[:, 0]).predict(x * 2.0**-40), expected)
