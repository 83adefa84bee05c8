import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import linprog
from sklearn.ensemble import RandomForestClassifier
from torch.testing import assert_close
from xgboost import XGBClassifier, XGBRegressor

from torchhdr import TreeNetwork
from torchhdr.sparse import prune_trees, reduce_atoms
from torchhdr.trees.forest import Cascade
from torchhdr.trees.readers import read_forest


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("n_atoms", [3, 7, 30, 5000])
def test_reduction_keeps_measurements_and_phases(dtype, n_atoms, device):
    a, x = (torch.randn(rows, n_atoms, dtype=dtype).to(device) for rows in (5, 2))
    x[:, 0] = 0
    reduced = reduce_atoms(a, x)
    assert_close(reduced @ a.T, x @ a.T, atol=1e-9, rtol=0)
    assert reduced.count_nonzero(1).max() <= (10 if dtype.is_complex else 5)
    assert (reduced.abs().sum(1) <= x.abs().sum(1) + 1e-9).all()
    assert_close(reduced.sgn(), x.sgn() * (reduced != 0))


def test_an_optimal_solution_stays_optimal():
    a, y = torch.randn(4, 12).double(), torch.randn(4).double()
    best = linprog(24 * [1], A_eq=torch.cat([a, -a], 1).numpy(), b_eq=y.numpy())
    spread = torch.tensor(best.x[:12] - best.x[12:]).repeat(3) / 3
    reduced = reduce_atoms(a.repeat(1, 3), spread)
    assert reduced.count_nonzero() == 4
    assert float(reduced.abs().sum()) == pytest.approx(best.fun)


def test_moments_in_any_units_are_kept():
    points = 1000 * torch.rand(20_000, dtype=torch.float64)
    moments, weights = points ** torch.arange(8)[:, None], torch.rand_like(points)
    reduced = reduce_atoms(moments, weights, cost=points**8)
    assert_close(moments @ reduced, moments @ weights, atol=0, rtol=1e-10)
    assert reduced.count_nonzero() == 8
    assert reduced @ points**8 < weights @ points**8


@pytest.mark.parametrize("cost", [None, torch.zeros(60)])
def test_rank_bounds_the_atoms_through_ties(cost):
    for _ in range(20):
        a = torch.randint(-1, 2, (9, 4)).double() @ torch.randint(-1, 2, (4, 60)).double()
        reduced = reduce_atoms(a, torch.ones(60).double(), cost=cost)
        assert_close(a @ reduced, a.sum(1), atol=1e-9, rtol=0)
        assert reduced.count_nonzero() <= 4


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="must have 3 columns"):
        reduce_atoms(torch.eye(3), torch.ones(4))
    with pytest.raises(ValueError, match="none below 0"):
        reduce_atoms(torch.eye(3), torch.ones(3), cost=-torch.ones(3))


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.normal(size=(200, 3)), columns=list("abc"))
    x["kind"] = pd.Categorical(rng.choice(list("uvwx"), 200))
    y = x.a * x.b + x.kind.isin(["u", "w"])
    return x.assign(c=x.c.where(x.a > -1)), y


def count_trees(network):
    return len(network.trees.value if network.is_soft else network.trees.splits.roots)


@pytest.mark.parametrize("soft", [False, True], ids=["exact", "soft"])
@pytest.mark.parametrize("kind", ["regression", "a tree for each class", "vector leaves"])
def test_pruning_keeps_the_chosen_scores(table, kind, soft, device):
    x, y = table
    labels, options = pd.qcut(y, 3, labels=False), {"n_estimators": 40, "max_depth": 3}
    if kind == "vector leaves":
        x = x[["a", "b", "c"]]
        model = RandomForestClassifier(**options, random_state=0).fit(x, labels)
    elif kind == "regression":
        model = XGBRegressor(**options, enable_categorical=True).fit(x, y)
    else:
        model = XGBClassifier(**options, enable_categorical=True).fit(x, labels)
    network = TreeNetwork.from_model(model, device)
    network = network.soften(x) if soft else network
    before = network.predict(x)

    pruned = prune_trees(network, x[:6])

    assert_close(pruned.predict(x[:6]), before[:6])
    assert_close(network.predict(x), before)
    assert count_trees(pruned) <= 6 * len(network.bias)
    assert pruned.trees.value.numel() < network.trees.value.numel() * 0.6
    reloaded = TreeNetwork().to(device)
    reloaded.load_state_dict(pruned.state_dict())
    assert_close(reloaded.predict(x), pruned.predict(x))
    pruned(pruned.encode(x)).sum().backward()
    assert pruned.trees.value.grad.any()


def test_pruning_keeps_the_mean_of_each_group(table):
    x, y = table
    network = TreeNetwork.from_model(XGBRegressor(enable_categorical=True).fit(x, y))
    pruned = prune_trees(network, x, groups=x.kind.cat.codes.set_axis(x.index + 1))
    change = pd.Series(pruned.predict(x) - network.predict(x)).groupby(x.kind, observed=True).mean()
    assert count_trees(pruned) == 4
    assert change.abs().max() < 1e-5


def test_pruning_a_cascade_keeps_its_scores(table):
    x, y = table[0][["a", "b"]].to_numpy(), table[1]
    first = XGBRegressor(n_estimators=5).fit(x, y)
    last = XGBRegressor(n_estimators=30).fit(np.c_[x, first.predict(x)], y)
    network = TreeNetwork.from_model(Cascade((read_forest(first), read_forest(last))))
    pruned = prune_trees(network, x[:5])
    assert count_trees(pruned) == 5
    assert_close(pruned.predict(x[:5]), network.predict(x[:5]))


def test_pruning_a_forest_that_adds_nothing(table):
    x = table[0][["a", "b"]]
    network = TreeNetwork.from_model(XGBRegressor(n_estimators=5).fit(x, np.ones(len(x))))
    assert_close(prune_trees(network, x).predict(x), torch.ones(len(x)))
    with pytest.raises(ValueError, match="at least one row"):
        prune_trees(network, x[:0])
    with pytest.raises(ValueError, match="one for each row"):
        prune_trees(network, x, groups=torch.arange(3))
    with pytest.raises(TypeError, match="from_model"):
        prune_trees(XGBRegressor(), x)
