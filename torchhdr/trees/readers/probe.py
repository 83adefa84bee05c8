"""Checking a reading against its source, since libraries change their formats."""

import warnings

import numpy as np
import torch

from torchhdr.trees.exact import ExactTrees
from torchhdr.trees.forest import Forest
from torchhdr.trees.inputs import InputCodes
from torchhdr.trees.readers.nodes import Reading, UnsupportedModelError

_N_ROWS = 48
_N_SAMPLED_NODES = 4096
# Sources sum thousands of trees in float32; a misread format is off by far more.
_TOLERANCE = 1e-4
_ROUNDING = 1e-12


def check_against_source(reading: Reading, name: str) -> None:
    """Raise unless the forest predicts as its source does on rows made to be hard."""
    forest = reading.forest
    x = probe_rows(forest, with_nan=reading.takes_nan)
    with warnings.catch_warnings(action="ignore"):  # the rows have no column names
        expected = np.asarray(reading.predict(x), np.float64).ravel()
    codes = InputCodes.from_forest(forest, torch.float64).cpu()
    with torch.no_grad():
        scores = ExactTrees.from_forest(forest, codes, torch.float64)(codes(torch.from_numpy(x)))
    actual = forest.link(scores + torch.from_numpy(forest.base)).numpy().ravel()
    slack = _TOLERANCE * np.abs(expected[np.isfinite(expected)]).max(initial=1e-30)
    slack += _ROUNDING * np.abs(forest.value).max()  # leaves may cancel to nearly 0
    if actual.shape != expected.shape or not np.allclose(actual, expected, rtol=0, atol=slack):
        raise UnsupportedModelError(
            f"This {name} cannot be reproduced: its own predictions differ from those of its "
            "trees as read. It may use an option or a format that torchhdr does not know."
        )


def probe_rows(forest: Forest, *, with_nan: bool) -> np.ndarray:
    """Make rows whose cells lie on or just past a threshold, on a level, or are missing."""
    generator = np.random.default_rng(0)
    nodes = generator.integers(len(forest.feature), size=_N_SAMPLED_NODES)
    nodes = nodes[(forest.children[nodes, 0] != nodes) & ~np.isin(nodes, forest.sets.node)]
    nodes = nodes[np.abs(forest.threshold[nodes]) < np.finfo(np.float32).max]
    threshold, set_nodes = forest.threshold[nodes], np.repeat(forest.sets.node, forest.sets.size)
    feature = forest.feature[np.concatenate([nodes, nodes, set_nodes])]
    values = np.concatenate([threshold, np.nextafter(threshold, np.inf), forest.sets.listed[:, 1]])

    counts = np.bincount(feature, minlength=forest.n_features)
    choice = (generator.random((_N_ROWS, forest.n_features)) * counts).astype(int)
    by_feature = np.append(values[np.argsort(feature)], 0.0)
    x = np.where(counts > 0, by_feature[np.cumsum(counts) - counts + choice], 0.0)
    if with_nan:
        x[generator.random(x.shape) < 0.1] = np.nan
    return x
