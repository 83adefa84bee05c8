"""Excess risk of debiased SGD and of stochastic Newton, on streams whose truth is known."""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
from scipy.special import softmax
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import SimpleImputer

from benchmarks.common import print_header, print_row
from torchhdr import DebiasedSGDRegressor, StochasticNewtonClassifier, StochasticNewtonRegressor

SIZES = (1_000, 10_000, 100_000, 1_000_000)
MASKS = {"independent": 1, "two blocks": 5}  # the number of columns that go missing together


def correlations(n_features: int, neighbours: float) -> np.ndarray:
    """Give a covariance that decays with the distance between columns."""
    return neighbours ** abs(np.subtract.outer(range(n_features), range(n_features)))


def draw_rows(
    generator: np.random.Generator, n_rows: int, truth: np.ndarray, block: int, neighbours: float
) -> tuple[np.ndarray, np.ndarray]:
    """Draw Gaussian rows with 30% of their cells missing, and a target with unit noise."""
    root = np.linalg.cholesky(correlations(len(truth), neighbours))
    x = generator.normal(size=(n_rows, len(truth))) @ root.T
    y = x @ truth + generator.normal(size=n_rows)
    x[np.repeat(generator.random((n_rows, len(truth) // block)) < 0.3, block, 1)] = np.nan
    return x, y


def debiased(n_draws: int) -> None:
    """Compare with least squares after mean imputation, as the rows grow."""
    print_header("masks", "correlation", "method", *(f"{n:,} rows" for n in SIZES), "slope")
    for masks, neighbours in [("independent", 0.5), ("two blocks", 0.5), ("independent", 0.9)]:
        risks, covariance = np.zeros((3, len(SIZES))), correlations(10, neighbours)
        for seed in range(n_draws):
            generator = np.random.default_rng(seed)
            truth = generator.normal(size=10)
            x, y = draw_rows(generator, SIZES[-1], truth, MASKS[masks], neighbours)
            for i, n in enumerate(SIZES):
                filled = np.where(np.isnan(x[:n]), SimpleImputer().fit(x[:n]).statistics_, x[:n])
                imputed = linear_model.Ridge(1e-9).fit(filled, y[:n])
                ours = DebiasedSGDRegressor().fit(x[:n], y[:n])
                errors = np.array([ours.coef_, ours.sgd_coef_, imputed.coef_]) - truth
                risks[:, i] += (errors @ covariance * errors).sum(1) / (2 * n_draws)
        for method, curve in zip(("coef_", "sgd_coef_", "mean imputation"), risks, strict=True):
            slope = np.polyfit(np.log(SIZES), np.log(curve), 1)[0]
            print_row([masks, neighbours, method, *curve, slope])


def excess_risk(model: Any, x: np.ndarray, scores: np.ndarray) -> float:
    """Give half the squared error, or the divergence, from the true scores' predictions."""
    if scores.shape[1] == 1:
        return float(np.mean((model.predict(x) - scores[:, 0]) ** 2) / 2)
    truth = softmax(scores, 1)
    return float((truth * np.log(truth / model.predict_proba(x).clip(1e-300))).sum(1).mean())


def softmax_sgd(x: np.ndarray, y: np.ndarray, step: float) -> Any:
    """Run one pass of averaged SGD on the softmax loss, which scikit-learn lacks."""
    model = linear_model.LogisticRegression(max_iter=1).fit(x[:500], y[:500])
    average = _compiled_softmax_pass(np.c_[x, np.ones(len(x))], y, step)
    model.coef_, model.intercept_ = average[:, :-1], average[:, -1]
    return model


@numba.njit
def _compiled_softmax_pass(x: np.ndarray, y: np.ndarray, step: float) -> np.ndarray:
    weights = np.zeros((y.max() + 1, x.shape[1]))
    total = weights.copy()
    for i in range(len(x)):
        scores = weights @ x[i]
        odds = np.exp(scores - scores.max())
        for k in range(len(odds)):
            weights[k] -= step * (odds[k] / odds.sum() - (k == y[i])) * x[i]
        total += weights
    return total / len(x)


def sgd_candidates(n_outputs: int) -> list[Callable[[np.ndarray, np.ndarray], Any]]:
    """List one pass of averaged SGD with each constant step of a grid."""
    steps = 2.0 ** np.arange(-6, 3)
    if n_outputs > 2:
        return [partial(softmax_sgd, step=step) for step in steps]
    make = linear_model.SGDRegressor
    if n_outputs == 2:
        make = partial(linear_model.SGDClassifier, "log_loss")
    options = {"average": True, "max_iter": 1, "tol": None, "penalty": None, "random_state": 0}
    return [make(learning_rate="constant", eta0=step, **options).fit for step in steps]


def newton(n_draws: int) -> None:
    """Compare one pass over 50,000 rows, at condition number 10,000, with the batch fit."""
    print_header("model", "batch fit", "Newton", "averaged Newton", "best averaged SGD", "its step")
    settings = {"linear": (20, 1, 0), "logistic": (20, 2, 0), "softmax": (10, 5, 0)}
    for name, (d, n_outputs, offset) in (settings | {"logistic, rare class": (20, 2, -6)}).items():
        ours, batch = StochasticNewtonRegressor, linear_model.LinearRegression()
        if n_outputs > 1:
            ours = StochasticNewtonClassifier
            batch = linear_model.LogisticRegression(alpha=1e-8, solver="newton-cholesky", tol=1e-8)
        fits = [batch.fit, ours().fit, ours(averaged=True).fit, *sgd_candidates(n_outputs)]
        risks = np.zeros(len(fits))
        for seed in range(n_draws):
            generator = np.random.default_rng(seed)
            sources = generator.normal(size=(70_000, d))
            rotation = np.linalg.qr(generator.normal(size=(d, d)))[0]
            x = sources * np.logspace(0, -2, d) @ rotation
            # Every direction carries as much of the signal.
            scores = sources @ generator.normal(size=(d, n_outputs)) * 1.5 / d**0.5
            scores[:, -1] += offset
            y = (scores + generator.gumbel(size=scores.shape)).argmax(1)
            if n_outputs == 1:
                y = scores[:, 0] + generator.normal(size=len(x))
            for i, fit in enumerate(fits):
                risks[i] += (
                    excess_risk(fit(x[:50_000], y[:50_000]), x[50_000:], scores[50_000:]) / n_draws
                )
        best = int(risks[3:].argmin())
        print_row([name, *risks[:3], risks[3 + best], 2.0 ** (best - 6)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=10)
    warnings.simplefilter("ignore", ConvergenceWarning)
    for experiment in (debiased, newton):
        experiment(parser.parse_args().draws)
