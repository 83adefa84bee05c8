"""A cascade that always has several levels, and a walk in plain Python."""

import numpy as np
from sklearn.ensemble import RandomForestRegressor

from torchhdr.trees.forest import Cascade
from torchhdr.trees.readers import read_forest


def stack_forests(x, y, n_levels):
    """Give scikit-learn forests in series, and the last one's predictions."""
    models, inputs = [], x
    for seed in range(n_levels):
        model = RandomForestRegressor(3, max_leaf_nodes=6, max_features=2, random_state=seed)
        models.append(model.fit(inputs, y))
        inputs = np.column_stack([x, model.predict(inputs)])
    return models, inputs[:, x.shape[1] :]


def as_cascade(models):
    return Cascade(tuple(read_forest(model) for model in models))


def two_levels(x, y):
    return as_cascade(stack_forests(x, y, 2)[0])


def path(forest, root, row):
    nodes = [root]
    while forest.children[nodes[-1], 0] != nodes[-1]:
        node = nodes[-1]
        value = row[forest.feature[node]]
        right = forest.missing_right[node] if np.isnan(value) else value > forest.threshold[node]
        nodes.append(forest.children[node, int(right)])
    return nodes
