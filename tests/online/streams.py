"""Streams whose true coefficients are known."""

import numpy as np

COEFFICIENTS = np.array([1.0, -2.0, 0.5, 1.5])
COVARIANCE = 0.5 ** abs(np.subtract.outer(range(4), range(4)))


def gaussian_rows(n_rows, *, missing=0.3, blocks=False, seed=0):
    """Correlated columns with holes, and a linear target with an intercept of 3 and unit noise."""
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(n_rows, 4)) @ np.linalg.cholesky(COVARIANCE).T
    y = 3 + x @ COEFFICIENTS + generator.normal(size=n_rows)
    holes = generator.random(x.shape) < missing
    return np.where(holes[:, [0, 0, 0, 3]] if blocks else holes, np.nan, x), y


def collinear_rows(n_rows, *, tails=None, seed=0):
    """Six copies of one column, half of their cells missing; the coefficients sum to 1."""
    generator = np.random.default_rng(seed)
    source = generator.standard_t(tails, n_rows) if tails else generator.normal(size=n_rows)
    x = np.where(generator.random((n_rows, 6)) < 0.5, np.nan, source[:, None])
    return x, source + generator.normal(size=n_rows)


def rows_with_a_late_column(n_rows):
    """Correlated columns with coefficients of 1; the first is all but absent until half way."""
    generator = np.random.default_rng(0)
    x = generator.normal(size=(n_rows, 1)) + generator.normal(size=(n_rows, 4))
    y = x.sum(1) + 0.3 * generator.normal(size=n_rows)
    x[generator.random(x.shape) < 0.2] = np.nan
    x[20 : n_rows // 2, 0] = np.nan
    return x, y


def labelled_rows(n_rows, n_classes, *, seed=0):
    """Ill-conditioned columns, labels from a softmax model, and its probabilities."""
    generator, fixed = np.random.default_rng(seed), np.random.default_rng(99)
    sources = generator.normal(size=(n_rows, 5))
    odds = np.exp(sources @ fixed.normal(size=(5, n_classes)) / 2)
    probabilities = odds / odds.sum(1, keepdims=True)
    labels = (probabilities.cumsum(1) < generator.random((n_rows, 1))).sum(1)
    mixing = np.logspace(0, -2, 5)[:, None] * np.linalg.qr(fixed.normal(size=(5, 5)))[0]
    return 10 + sources @ mixing, labels, probabilities


def excess_risk(coefficients):
    error = np.asarray(coefficients).ravel() - COEFFICIENTS
    return error @ COVARIANCE @ error / 2
