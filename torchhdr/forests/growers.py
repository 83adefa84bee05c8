"""Least-squares trees, grown by other libraries. Only their splits are used."""

import json

import numpy as np
import torch
import xgboost
from sklearn.tree import DecisionTreeRegressor

from torchhdr.forests.cart import column_factors, undo_factors
from torchhdr.trees.columns import SourceColumns
from torchhdr.trees.forest import Forest
from torchhdr.trees.readers import sklearn as sklearn_reader
from torchhdr.trees.readers.xgboost import read_splits

# Slicing a tree out of a booster takes longer than growing it. Reading a whole booster is quick
# while it is small, so a new one starts every few trees.
_TREES_PER_BOOSTER = 3


class BinnedTrees:
    """XGBoost's trees, on columns that are binned once."""

    def __init__(
        self, x: np.ndarray, weight: np.ndarray | None, *, depth: int, min_rows: int, max_bins: int
    ) -> None:
        threads = torch.get_num_threads()
        self.columns = SourceColumns(x.shape[1])
        self.weight = np.ones(len(x), np.float32) if weight is None else weight.astype(np.float32)
        self.rows = xgboost.QuantileDMatrix(x.astype(np.float32), max_bin=max_bins, nthread=threads)
        self.parameters = {
            "max_depth": depth,
            "min_child_weight": min_rows - 0.999,  # weights have a mean of 1
            "max_bin": max_bins,
            "lambda": 0,
            "base_score": 0,
            "nthread": threads,
        }
        self.medians, self.n_grown = np.median(x, 0), 0  # NaN for a column with holes

    def __call__(self, target: np.ndarray) -> Forest:
        """Grow a tree that fits ``target``."""
        position = self.n_grown % _TREES_PER_BOOSTER
        if position == 0:
            self.booster = xgboost.Booster(self.parameters, [self.rows])
        gradient = _normalize(target).astype(np.float32) * self.weight
        self.booster.boost(self.rows, position, grad=gradient, hess=self.weight)
        model = json.loads(self.booster.save_raw("json"))
        self.n_grown += 1
        nodes = read_splits(model["learner"]["gradient_booster"]["model"]["trees"][-1:])
        # XGBoost sends a hole that it never met to one end. The median is nearer the truth.
        median = self.medians[nodes["feature"]]
        nodes["missing_right"] = np.where(
            np.isnan(median), nodes["missing_right"], median > nodes["threshold"]
        )
        value, group = np.zeros((len(nodes["feature"]), 1)), np.zeros(1, np.int64)
        return Forest(self.columns, **nodes, value=value, tree_group=group, base=np.zeros(1))


class ExactSplitTrees:
    """scikit-learn's trees, which try every threshold."""

    def __init__(
        self, x: np.ndarray, weight: np.ndarray | None, *, depth: int, min_rows: int, seed: int
    ) -> None:
        self.factors = column_factors(x)
        self.x, self.weight = np.asfortranarray(x * self.factors, np.float32), weight
        self.tree = DecisionTreeRegressor(
            max_depth=depth, min_samples_leaf=min_rows, random_state=np.random.RandomState(seed)
        )

    def __call__(self, target: np.ndarray) -> Forest:
        """Grow a tree that fits ``target``."""
        self.tree.fit(self.x, _normalize(target), self.weight)
        return undo_factors(sklearn_reader.read(self.tree).forest, self.factors)


def _normalize(target: np.ndarray) -> np.ndarray:
    """Bring a target to a unit size, since both libraries stop below an absolute gain."""
    return np.asarray(target / (np.abs(target).mean() or 1.0))
