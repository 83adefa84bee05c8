"""Small tables, and comparisons with a source model."""

import numpy as np
import pandas as pd
import torch

from torchhdr import TreeNetwork


def numeric_table(n_rows=300, *, missing=0.0, seed=0):
    """Columns in unlike units, one of them with ties; and a target that depends on all."""
    generator = np.random.default_rng(seed)
    z = generator.normal(size=(n_rows, 4))
    y = (
        z[:, 0] * z[:, 1]
        + np.sin(2 * z[:, 2])
        + (z[:, 3] > 0.5)
        + 0.1 * generator.normal(size=n_rows)
    )
    x = z * [1, 1e-3, 50, 2] + [0, 0, 2000, 0]
    x[:, 3] = x[:, 3].round()
    x[generator.random(x.shape) < missing] = np.nan
    return x, y


def mixed_frame(n_rows=400, *, seed=0, levels=("oak", "ash", "elm", "fir", "yew", "box")):
    """Numbers and text with holes, and a target that depends on the levels out of order."""
    generator = np.random.default_rng(seed)
    size, code = generator.normal(size=n_rows), generator.integers(len(levels), size=n_rows)
    plot = generator.choice([5, 70, 100], n_rows)
    y = size + 3 * (code % 2) + 2 * (plot == 70) + 0.1 * generator.normal(size=n_rows)
    frame = pd.DataFrame({"trunk size": size, "wood": np.array(levels)[code], "plot": plot})
    frame.loc[generator.random(n_rows) < 0.1, "wood"] = None
    frame.loc[generator.random(n_rows) < 0.1, "trunk size"] = np.nan
    return frame, y


def as_categories(frame):
    return frame.astype({"wood": "category", "plot": "category"})


def classes(y, n_classes):
    """Cut a target into classes of unequal size."""
    return np.digitize(y, np.quantile(y, np.linspace(0, 1, n_classes + 1)[1:-1] ** 0.7))


def hard_rows(x):
    """The rows themselves, which sit on thresholds, and their nearest neighbours."""
    single = x.astype(np.float32)
    steps = [np.nextafter(single, np.float32(side)) for side in (-np.inf, np.inf)]
    return np.concatenate([x, x - 1e-10, x + 1e-10, single, *steps, np.roll(x, 1, 1)])


def assert_equal_predictions(actual, expected):
    expected = np.asarray(expected)
    assert isinstance(actual, torch.Tensor)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual.numpy(force=True), expected, 0, 1e-5 * np.abs(expected).max())


def assert_reproduces(model, x):
    predict = model.predict_proba if hasattr(model, "predict_proba") else model.predict
    network = TreeNetwork.from_model(model)
    assert_equal_predictions(network.predict(x), predict(x))
    return network
