"""Mondrian, centred and median forests."""

import math
from itertools import combinations, product

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.data import numeric_table
from tests.forests.models import path
from torchhdr.forests import partition
from torchhdr.forests.interpolating import grow_interpolating_forest
from torchhdr.forests.mondrian import grow_mondrian_forest
from torchhdr.forests.predict import find_leaves, predict
from torchhdr.trees.forest import Cascade

X, Y = numeric_table(200, missing=0.1)
GENERATOR = np.random.default_rng(0)
CUBE = np.vstack([[0, 0], [1, 1], GENERATOR.random((62, 2))])
CUBE_Y, QUERIES = GENERATOR.normal(5, 1, (64, 1)), GENERATOR.random((50, 2))
WEIGHT = GENERATOR.uniform(0.2, 3, 64)


def values(forest, x):
    return predict(Cascade((forest,)), x)


def together(forest, queries, x):
    """Tell, as (query, row, tree), which rows share a query's cell."""
    return find_leaves(forest, queries)[:, None] == find_leaves(forest, x)


def test_walk_matches_plain_python():
    forest = grow_mondrian_forest(X, Y[:, None], n_trees=3)[0]
    rows = numeric_table(50, missing=0.3, seed=1)[0]
    expected = [[path(forest, root, row)[-1] for root in forest.roots] for row in rows]
    assert find_leaves(forest, rows).tolist() == expected


def test_two_rows_share_a_mondrian_cell_with_probability_exp_of_minus_their_distance():
    x = CUBE[:7] * [1000, 0.01]
    forest = grow_mondrian_forest(x, CUBE_Y[:7], lifetime=2.0, n_trees=1500)[0]
    shares = together(forest, x, x).mean(2)
    for a, b in combinations(range(7), 2):
        expected = math.exp(-2 * np.abs(CUBE[a] - CUBE[b]).sum())
        assert shares[a, b] == pytest.approx(expected, abs=0.04)  # 3 deviations


@pytest.mark.parametrize("lifetime", [3.0, None])
def test_mondrian_leaves_predict_their_weighted_mean(lifetime):
    forest = grow_mondrian_forest(CUBE, CUBE_Y, WEIGHT, lifetime=lifetime, n_trees=5)[0]
    shares = together(forest, QUERIES, CUBE) * WEIGHT[:, None]
    expected = (shares / shares.sum(1, keepdims=True)).mean(2) @ CUBE_Y
    assert_allclose(values(forest, QUERIES), expected)


@pytest.mark.parametrize("noise", [0.05, 2.0])
def test_chosen_lifetime_is_nearly_the_best_on_new_rows(noise):
    generator = np.random.default_rng(1)
    x = generator.random((1200, 2))
    truth = np.sin(6 * x[:, :1]) + x[:, 1:]
    y = (truth + noise * generator.normal(size=truth.shape))[:600]

    def risk(lifetime):
        forest = grow_mondrian_forest(x[:600], y, lifetime=lifetime, n_trees=20)[0]
        return np.square(values(forest, x[600:]) - truth[600:]).mean()

    assert risk(None) < 1.3 * min(map(risk, (1, 2, 4, 8, 16, 32, np.inf)))


@pytest.mark.parametrize("kind", ["centred", "void_free", "kerf"])
def test_centred_trees_are_aggregated_by_their_definitions(kind):
    forest = grow_interpolating_forest(CUBE, CUBE_Y, WEIGHT, kind=kind, depth=7, n_trees=3)
    cells = together(forest, QUERIES, CUBE) * WEIGHT[:, None]
    counts, sums = cells.sum(1), (cells * CUBE_Y).sum(1)
    mean, some = np.average(CUBE_Y[:, 0], weights=WEIGHT), counts.any(1)
    assert 0 < some.sum() < len(some)
    with np.errstate(invalid="ignore"):
        expected = {
            "centred": np.where(counts > 0, sums / counts, mean).mean(1),
            "void_free": np.nansum(sums / counts, 1) / (counts > 0).sum(1),
            "kerf": sums.sum(1) / counts.sum(1),
        }[kind]
    assert_allclose(values(forest, QUERIES)[:, 0], np.where(some, expected, mean))


def test_centred_cells_follow_the_enumerated_cut_sequences():
    kernel = np.zeros((50, 64))
    for cuts in product(range(2), repeat=4):
        n_cells = 2 ** np.bincount(cuts, minlength=2)
        query, row = (np.minimum(np.floor(a * n_cells), n_cells - 1) for a in (QUERIES, CUBE))
        kernel += (query[:, None] == row).all(2) / 16
    forest = grow_interpolating_forest(CUBE, CUBE_Y, kind="kerf", depth=4, n_trees=2000)
    assert_allclose(together(forest, QUERIES, CUBE).mean(2), kernel, atol=0.05)  # 4 deviations
    assert_allclose(values(forest, QUERIES), kernel @ CUBE_Y / kernel.sum(1)[:, None], atol=0.05)


def test_one_row_for_each_cell_leaves_a_share_of_one_over_e_empty():
    x = np.random.default_rng(0).random((5120, 3))
    forest = grow_interpolating_forest(x[:4096], x[:4096, :1], kind="void_free", n_trees=5)
    occupied = forest.value[find_leaves(forest, x[4096:]), -1]
    assert 1 - occupied.mean() == pytest.approx(1 / math.e, abs=0.03)


@pytest.mark.parametrize("kind", ["median", "breiman"])
@pytest.mark.parametrize("unit", [1e-12, 1e9])
def test_full_depth_interpolates_and_averages_equal_rows(kind, unit):
    x, y = np.vstack([X, X[:1]]), unit * np.append(Y, 7.0)[:, None]
    x = np.column_stack([x, np.ones(201)])
    equal = np.array([[np.array_equal(a, b, equal_nan=True) for a in x] for b in x])
    forest = grow_interpolating_forest(x, y, kind=kind, n_trees=5)
    assert_allclose(values(forest, x), equal @ y / equal.sum(1)[:, None], atol=1e-9 * unit)


def test_median_cuts_lie_midway_and_put_the_odd_row_left():
    forest = grow_interpolating_forest(CUBE[:45], CUBE_Y[:45], n_trees=4)
    for root in forest.roots:
        paths = [path(forest, root, row) for row in CUBE[:45]]
        for node in {node for nodes in paths for node in nodes[:-1]}:
            cells = np.sort(CUBE[:45][[node in nodes for nodes in paths], forest.feature[node]])
            half = (len(cells) + 1) // 2
            assert forest.threshold[node] == (cells[half - 1] + cells[half]) / 2


def test_hole_in_a_column_that_had_none_follows_the_majority():
    x = np.array([[0.0], [0.9], [0.95], [1.0]])
    forest = grow_interpolating_forest(x, np.array([[0.0], [6], [6], [6]]), kind="centred", depth=1)
    assert_allclose(values(forest, np.array([[np.nan]])), 6)


def test_forest_past_the_limit_is_refused_after_one_tree(monkeypatch):
    monkeypatch.setattr(partition, "MAX_BYTES", 10**6)
    with pytest.raises(ValueError, match=r"Use at most \d\d trees"):
        grow_interpolating_forest(X, Y[:, None], n_trees=100)


def test_large_trees_are_grown_and_walked_as_small_ones_are():
    generator = np.random.default_rng(0)
    x, y = generator.normal(size=(20_000, 4)), generator.normal(size=(20_000, 2))
    x[::7, 0] = np.nan
    forest = grow_interpolating_forest(x, y, n_trees=2)
    assert_allclose(values(forest, x), y, atol=1e-12)
    expected = forest.base + forest.value[find_leaves(forest, x + 0.1)].sum(1)
    assert_allclose(values(forest, x + 0.1), expected)
