import copy
import math
from itertools import combinations

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import gammaln, logsumexp

from tests.data import classes, hard_rows, numeric_table
from tests.forests.models import path
from torchhdr.forests.amf import AggregatedMondrianForest
from torchhdr.forests.amf_cpu import TIME
from torchhdr.forests.predict import find_leaves, forest_scores

X, Y = numeric_table(400)
X = X.astype(np.float32).astype(np.float64)
LABELS = classes(Y, 3)


def prunings(tree, node=0):
    """Give every pruning's leaves, and how many of its nodes are inner nodes of the tree."""
    left, right = tree.children[node]
    if left == node:
        return [([node], 0)]
    below = [(a + b, 1 + m + n) for a, m in prunings(tree, left) for b, n in prunings(tree, right)]
    return [([node], 1), *below]


def rows_by_node(tree, x):
    paths = [path(tree, 0, row) for row in x]
    return [[i for i, p in enumerate(paths) if node in p] for node in range(len(tree.feature))]


def average_over_prunings(tree, queries, log_weights, forecasts):
    every = prunings(tree)
    logs = np.array([sum(log_weights[n] for n in ends) - k * math.log(2) for ends, k in every])
    shares = np.exp(logs - logsumexp(logs))
    reached = [set(path(tree, 0, query)) for query in queries]
    return [
        shares @ np.array([forecasts[nodes.intersection(ends).pop()] for ends, _ in every])
        for nodes in reached
    ]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("step", "charge"), [(1.0, True), (0.4, True), (1.0, False)])
def test_classifier_is_the_average_over_enumerated_prunings(step, charge, seed):
    options = {"step": step, "charge_first_row": charge, "split_pure": True, "seed": seed}
    forest = AggregatedMondrianForest(4, 3, dirichlet=0.3, n_trees=1, **options)
    forest.learn(X[:9], LABELS[:9])
    tree = forest.to_forest()
    assert len(tree.feature) == 17
    counts = np.array(
        [np.bincount(LABELS[rows], minlength=3) for rows in rows_by_node(tree, X[:9])]
    )
    # The Dirichlet-multinomial likelihood; a first row that is not charged cost log 3.
    likelihood = (gammaln(counts + 0.3) - gammaln(0.3)).sum(1)
    likelihood += gammaln(0.9) - gammaln(counts.sum(1) + 0.9) + (not charge) * math.log(3)
    forecasts = (counts + 0.3) / (counts.sum(1, keepdims=True) + 0.9)
    expected = average_over_prunings(tree, X[:40], step * likelihood, forecasts)
    assert_allclose(forest.predict(X[:40]), expected, 1e-12)


@pytest.mark.parametrize("charge", [False, True])
def test_regressor_is_the_average_over_enumerated_prunings(charge):
    y = np.column_stack([Y, 100 * X[:, 0]])[:9]
    options = {"n_trees": 1, "step": 2.0, "charge_first_row": charge}
    forest = AggregatedMondrianForest(4, 2, dirichlet=None, **options)
    forest.learn(X[:9], y)
    errors = [np.zeros(2)] + [(y[t] - y[:t].mean(0)) ** 2 for t in range(1, 9)]
    rates = [np.zeros(2)] + [1 / np.mean(errors[1 : t + 1], 0) for t in range(1, 9)]

    def log_weight(rows):
        later = [rates[t] @ (y[t] - y[rows[:i]].mean(0)) ** 2 for i, t in enumerate(rows) if i]
        return -sum(later) - charge * rates[rows[0]] @ errors[rows[0]]

    tree = forest.to_forest()
    members = rows_by_node(tree, X[:9])
    means = [y[rows].mean(0) for rows in members]
    expected = average_over_prunings(tree, X[:40], [log_weight(rows) for rows in members], means)
    assert_allclose(forest.predict(X[:40]), expected, 1e-10)


def test_regret_against_every_pruning_is_at_most_its_size_times_log_2():
    options = {
        "n_trees": 1,
        "split_pure": True,
        "charge_first_row": True,
        "max_megabytes": 21 * 108 / 2**20,
    }
    forest = AggregatedMondrianForest(4, 3, dirichlet=0.5, **options)
    forest.learn(X[:11], LABELS[:11])
    assert forest.n_nodes[0] == forest.max_nodes == 21  # so the tree is now fixed
    tree, own_loss = forest.to_forest(), 0.0
    for row in range(11, 400):
        own_loss -= math.log(forest.predict(X[[row]])[0, LABELS[row]])
        forest.learn(X[[row]], LABELS[[row]])
    # The first rows' loss is the mixture's weight after them.
    start = AggregatedMondrianForest(4, 3, dirichlet=0.5, **options)
    start.learn(X[:11], LABELS[:11])
    own_loss -= start.nodes["record"][0, 0, -1]
    counts = np.array([np.bincount(LABELS[rows], minlength=3) for rows in rows_by_node(tree, X)])
    losses = (
        gammaln(counts.sum(1) + 1.5) - gammaln(1.5) - (gammaln(counts + 0.5) - gammaln(0.5)).sum(1)
    )
    bounds = [losses[ends].sum() + (2 * len(ends) - 1) * math.log(2) for ends, _ in prunings(tree)]
    assert min(losses[ends].sum() for ends, _ in prunings(tree)) <= own_loss <= min(bounds)


def test_two_rows_share_a_cell_as_in_a_mondrian_process():
    x = np.array([[0, 0], [1, 10], [0.3, 2], [0.9, 5], [0.35, 6], [0.5, 1]])
    forest = AggregatedMondrianForest(2, 1, dirichlet=None, n_trees=1500)
    forest.learn(x, np.arange(6))
    trees = forest.to_forest()
    time = forest.nodes["record"][:, :11, TIME].ravel()
    trees.children[time > 1.5] = np.flatnonzero(time > 1.5)[:, None]
    leaves = find_leaves(trees, x)
    for a, b in combinations(range(6), 2):
        expected = math.exp(-1.5 * np.abs(x[a] - x[b]) @ [1, 0.1])
        assert (leaves[a] == leaves[b]).mean() == pytest.approx(expected, abs=0.04)  # 3 deviations


@pytest.mark.parametrize(("dirichlet", "y"), [(0.1, LABELS), (None, Y)])
def test_batches_threads_and_restoring_do_not_change_the_model(dirichlet, y):
    def make():
        return AggregatedMondrianForest(4, 3 if dirichlet else 1, dirichlet=dirichlet, n_trees=3)

    # Batches do matter while they widen the ranges, so the extremes come first.
    x = np.vstack([X.min(0), X.max(0), X[2:]])
    whole, threads = make(), torch.get_num_threads()
    try:
        torch.set_num_threads(2)
        whole.learn(x, y)
        expected = whole.predict(X + 0.1)
    finally:
        torch.set_num_threads(threads)
    first, second = make(), make()
    for row in range(150):
        first.learn(x[[row]], y[[row]])
    second.restore(first.state())
    second.learn(x[150:], y[150:])
    assert_array_equal(second.predict(X + 0.1), expected)


@pytest.mark.parametrize("missing", [0.0, 0.1])
def test_exported_trees_predict_the_same(missing):
    x = numeric_table(400, missing=missing)[0]
    forest = AggregatedMondrianForest(4, 3, dirichlet=0.1)
    forest.learn(x, LABELS)
    trees = forest.to_forest()
    on_thresholds = np.random.default_rng(0).choice(trees.threshold, (300, 4))
    rows = np.vstack([hard_rows(numeric_table(missing=0.2)[0]), hard_rows(on_thresholds)])
    assert_allclose(forest_scores(trees, rows), forest.predict(rows), 1e-12)


@pytest.mark.parametrize("run", [0, 60, 1000])
def test_long_run_of_one_class_does_not_shut_out_the_other(run):
    x = np.random.default_rng(0).random((3000, 2))
    inside = (np.abs(x - 0.5) < 0.3).all(1)
    order = np.append(np.flatnonzero(~inside[:2000])[:run], np.arange(2000))
    forest = AggregatedMondrianForest(2, 2, dirichlet=0.5)
    forest.learn(x[order], inside[order])
    assert (forest.predict(x[2000:]).argmax(1) == inside[2000:]).mean() > 0.96


def test_memory_cap_holds_and_learning_goes_on():
    forest = AggregatedMondrianForest(4, 1, dirichlet=None, max_megabytes=0.05)
    forest.learn(X, Y)
    assert 0.045 < sum(array.nbytes for array in forest.nodes.values()) / 2**20 <= 0.05
    before = forest.predict(X).mean()
    forest.learn(X, Y + 10)
    assert forest.predict(X).mean() - before == pytest.approx(5, abs=0.1)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X[:2, :3], [0, 1], r"x must have shape \(n_rows, 4\)"),
        (X[:2], [0, 3], "integers from 0 to 2"),
        (X[:2], [0, 0.5], "integers from 0 to 2"),
        (X[:2], [0, np.nan], "NaN or infinity"),
        (X[:2], [0], "y must have shape"),
        (1e300 * X[:2], [0, 1], "beyond 3e38"),
    ],
)
def test_bad_rows_are_refused_before_any_is_learned(x, y, message):
    forest = AggregatedMondrianForest(4, 3, dirichlet=0.5)
    with pytest.raises(ValueError, match=message):
        forest.learn(x, y)
    with pytest.raises(RuntimeError, match="no row yet"):
        forest.predict(X)


@pytest.mark.parametrize("first", [np.nan, 1.0, 3000.0])
@pytest.mark.parametrize("low", [0.0, 2000.0])
def test_holes_stay_apart_from_values_that_come_later(first, low):
    forest = AggregatedMondrianForest(1, 1, dirichlet=None, step=10)
    forest.learn([[np.nan], [first]], [10, 10 if np.isnan(first) else 1])
    x = np.tile([low, low + 1, np.nan], 200)[:, None]
    forest.learn(x, np.tile([0, 1, 10], 200))
    assert forest.stand_in[0] < low
    assert_allclose(forest.predict(x[:3])[:, 0], [0, 1, 10], atol=0.05)
    assert_allclose(forest_scores(forest.to_forest(), x[:3]), forest.predict(x[:3]))


def test_a_column_that_fills_late_is_measured_by_its_own_range():
    generator = np.random.default_rng(0)
    x = np.c_[generator.choice([2000.0, 2001.0, np.nan], 600), generator.random(600)]
    y = np.nan_to_num(x[:, 0] - 2000, nan=10)
    forest = AggregatedMondrianForest(2, 1, dirichlet=None, step=10)
    forest.learn([[np.nan, 0], [np.nan, 1]], [10, 10])
    forest.learn(x, y)
    assert_allclose(forest.predict([[2000, 0.5], [2001, 0.5]])[:, 0], [0, 1], atol=0.1)


def test_a_damaged_spare_node_is_refused():
    forest = AggregatedMondrianForest(4, 3, dirichlet=0.5)
    forest.learn(X, LABELS)
    state = forest.state()
    state["feature"][forest.n_nodes.argmin(), -1] = 10**9
    with pytest.raises(ValueError, match="out of range"):
        AggregatedMondrianForest(4, 3, dirichlet=0.5).restore(state)


def test_a_copy_drops_the_spare_room_and_learns_the_same():
    forest = AggregatedMondrianForest(4, 3, dirichlet=0.5)
    forest.learn(X, LABELS)
    twin = copy.deepcopy(forest)
    assert twin.nodes["left"].shape[1] == forest.n_nodes.max() < forest.nodes["left"].shape[1]
    for model in (forest, twin):
        model.learn(X + 0.1, LABELS)
    assert_array_equal(twin.predict(X), forest.predict(X))


@pytest.mark.parametrize("max_megabytes", [0.01, 10])
@pytest.mark.parametrize("order", ["random", "sorted"])
def test_a_batch_grows_the_trees_of_single_rows_up_to_the_cap(order, max_megabytes):
    rows = np.arange(400) if order == "random" else X[:, 0].argsort()
    x, y = np.vstack([X.min(0), X.max(0), X[rows]]), np.append([0, 1], LABELS[rows])
    whole, single = (
        AggregatedMondrianForest(4, 3, dirichlet=0.1, n_trees=2, max_megabytes=max_megabytes)
        for _ in range(2)
    )
    whole.learn(x, y)
    for row in range(len(x)):
        single.learn(x[[row]], y[[row]])
    assert_array_equal(whole.n_nodes, single.n_nodes)
    queries = np.where(X > 1, np.nan, X + 0.1)
    assert_array_equal(whole.predict(queries), np.vstack([single.predict([q]) for q in queries]))
