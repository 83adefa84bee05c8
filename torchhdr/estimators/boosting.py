"""Proximal boosting as scikit-learn estimators."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from torchhdr.core.checks import (
    check_choice,
    check_counts,
    check_positive,
    check_shares,
)
from torchhdr.estimators.forest import ForestEstimator, target_matrix
from torchhdr.estimators.supervised import Classifier, Examples, Regressor
from torchhdr.forests import losses
from torchhdr.forests.boosting import VARIANTS, Boosted, Variant, boost
from torchhdr.forests.predict import forest_scores
from torchhdr.trees.forest import Forest
from torchhdr.trees.link import Link

_LEARNING_RATES = {"plain": 0.1, "residual": 0.1, "accelerated": 0.01}
_FEWEST_HELD_OUT = 20  # fewer rows would stop training at random
_N_FOLDS = 5


class _BoostingEstimator(ForestEstimator):
    """What the regressor and the classifier share."""

    _findings = ("n_estimators_", "losses_")
    variant: Variant
    proximal_step: float
    line_search: bool
    learning_rate: float | None
    n_estimators: int
    max_depth: int
    min_samples_leaf: int
    max_bins: int | None
    patience: int | None
    validation_fraction: float

    def _check_options(self) -> None:
        check_choice("variant", self.variant, VARIANTS)
        check_positive(proximal_step=self.proximal_step, learning_rate=self.learning_rate)
        counts = ("n_estimators", "max_depth", "min_samples_leaf", "max_bins", "patience")
        check_counts(**{name: getattr(self, name) for name in counts})
        if self.max_bins == 1:
            raise ValueError("max_bins must be at least 2, or None; got 1.")
        check_shares(validation_fraction=self.validation_fraction)
        if not self.line_search and self.learning_rate is not None:
            raise ValueError("Without line_search there is no learning_rate: set proximal_step.")

    def _hold_out(self, strata: np.ndarray, seed: int) -> list[np.ndarray]:
        """Choose the rows that judge: one set, or the folds of a small table, or none.

        No stratum leaves training altogether.
        """
        if self.patience is None:
            return []
        order = np.lexsort([np.random.default_rng(seed).random(len(strata)), strata])
        _, first, counts = np.unique(strata[order], return_index=True, return_counts=True)
        place, size = order.argsort(), counts.repeat(counts)
        ends = first + (self.validation_fraction * counts).astype(int)
        held_out = place < ends.repeat(counts)[place]
        if held_out.sum() >= _FEWEST_HELD_OUT:
            return [held_out]
        spare = size[place] > 1
        if spare.sum() < 2 * _N_FOLDS:
            return []
        folds = ((place % _N_FOLDS == fold) & spare for fold in range(_N_FOLDS))
        return [fold for fold in folds if fold.any()]

    def _boost(
        self,
        examples: Examples,
        y: np.ndarray,
        loss: losses.Loss,
        seed: int,
        n_rounds: int,
        held_out: np.ndarray | None = None,
        rows: np.ndarray | slice = slice(None),
    ) -> Boosted:
        rate = self.learning_rate or _LEARNING_RATES[self.variant]
        return boost(
            examples.x[rows],
            y[rows],
            None if examples.weight is None else examples.weight[rows],
            loss=loss,
            variant=self.variant,
            proximal_step=self.proximal_step,
            learning_rate=rate if self.line_search else None,
            n_rounds=n_rounds,
            depth=self.max_depth,
            min_rows=self.min_samples_leaf,
            max_bins=self.max_bins,
            held_out=held_out,
            patience=self.patience,
            seed=seed,
        )

    def _boost_and_stop(
        self,
        examples: Examples,
        y: np.ndarray,
        loss: losses.Loss,
        folds: list[np.ndarray],
        seed: int,
    ) -> tuple[Forest, dict[str, Any]]:
        """Stop on the one held-out set, or train on all rows for the folds' best round."""
        run = partial(self._boost, examples, y, loss, seed)
        if len(folds) > 1:
            curves = [run(self.n_estimators, fold).losses for fold in folds]
            longest = max(map(len, curves))
            padded = [np.pad(curve, (0, longest - len(curve)), "edge") for curve in curves]
            history = np.mean(padded, 0).tolist()
            forest = run(int(np.argmin(history)) + 1).forest
        else:
            forest, history = run(self.n_estimators, *folds)
        return forest, {"n_estimators_": forest.n_trees // y.shape[1], "losses_": history}


class ProximalBoostingRegressor(Regressor, _BoostingEstimator):
    """Boosting on proximal residuals, which stay informative where a loss has a kink.

    Args:
        loss: "squared" for the mean, "absolute" for the median, "pinball" for a quantile.
        quantile: For "pinball"; if None, 0.5.
        variant: "plain", "residual" or "accelerated".
        proximal_step: Towards 0, this is gradient boosting. For "absolute" and "pinball", its
            unit is the target's median absolute deviation.
        line_search: Whether each leaf takes its best constant. If not, a tree counts with
            ``proximal_step / sqrt(round)``, as in the convergence theorem of "residual".
        learning_rate: The factor on those constants. If None, 0.1, or 0.01 for "accelerated".
        n_estimators: The most rounds.
        max_depth, min_samples_leaf: The limits of each tree.
        max_bins: The bins of each column, for XGBoost's trees. If None, scikit-learn's exact
            trees, which are much slower.
        patience: Rounds without a gain on the held-out rows before stopping. If None, all rows
            train for all rounds. Either way, the best round is kept.
        validation_fraction: The share of rows held out. If that is under 20 rows, five folds
            choose the number of rounds, and then all rows train.
        categorical: Names or positions of numeric columns that hold categories.
        random_state: For the held-out rows.

    Attributes:
        n_estimators_: The number of rounds kept.
        losses_: The mean loss after each round: on held-out rows, or else on the training rows.
    """

    def __init__(
        self,
        loss: Literal["squared", "absolute", "pinball"] = "absolute",
        *,
        quantile: float | None = None,
        variant: Variant = "plain",
        proximal_step: float = 1.0,
        line_search: bool = True,
        learning_rate: float | None = None,
        n_estimators: int = 1000,
        max_depth: int = 5,
        min_samples_leaf: int = 5,
        max_bins: int | None = 256,
        patience: int | None = 30,
        validation_fraction: float = 0.1,
        categorical: Sequence[str | int] | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.loss, self.quantile, self.variant = loss, quantile, variant
        self.proximal_step, self.learning_rate = proximal_step, learning_rate
        self.line_search = line_search
        self.n_estimators, self.max_depth, self.max_bins = n_estimators, max_depth, max_bins
        self.min_samples_leaf, self.patience = min_samples_leaf, patience
        self.validation_fraction, self.categorical = validation_fraction, categorical
        self.random_state = random_state

    def _grow(self, examples: Examples, seed: int) -> tuple[Forest, dict[str, Any]]:
        self._check_options()
        if self.quantile is not None and not (self.loss == "pinball" and 0 < self.quantile < 1):
            raise ValueError(
                "quantile must be between 0 and 1, with loss='pinball'; "
                f"got {self.quantile}, with loss={self.loss!r}."
            )
        choices = {
            "squared": losses.Squared(),
            "absolute": losses.Pinball(0.5, scale=2),
            "pinball": losses.Pinball(self.quantile or 0.5),
        }
        check_choice("loss", self.loss, choices)
        folds = self._hold_out(np.zeros(len(examples.y)), seed)
        return self._boost_and_stop(examples, examples.y, choices[self.loss], folds, seed)


class ProximalBoostingClassifier(Classifier, _BoostingEstimator):
    """Proximal boosting for classes; other arguments are as in the regressor.

    More than two classes are each boosted against the rest. Their scores, and those of the
    hinge loss, become probabilities through a temperature fitted on the held-out rows.

    Args:
        loss: "logistic", "hinge" or "exponential".
    """

    def __init__(
        self,
        loss: Literal["logistic", "hinge", "exponential"] = "logistic",
        *,
        variant: Variant = "plain",
        proximal_step: float = 1.0,
        line_search: bool = True,
        learning_rate: float | None = None,
        n_estimators: int = 1000,
        max_depth: int = 5,
        min_samples_leaf: int = 5,
        max_bins: int | None = 256,
        patience: int | None = 30,
        validation_fraction: float = 0.1,
        categorical: Sequence[str | int] | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.loss, self.variant = loss, variant
        self.proximal_step, self.learning_rate = proximal_step, learning_rate
        self.line_search = line_search
        self.n_estimators, self.max_depth, self.max_bins = n_estimators, max_depth, max_bins
        self.min_samples_leaf, self.patience = min_samples_leaf, patience
        self.validation_fraction, self.categorical = validation_fraction, categorical
        self.random_state = random_state

    def _grow(self, examples: Examples, seed: int) -> tuple[Forest, dict[str, Any]]:
        self._check_options()
        choices = {
            "logistic": losses.Logistic(),
            "hinge": losses.Hinge(),
            "exponential": losses.Exponential(),
        }
        check_choice("loss", self.loss, choices)
        indicators, folds = target_matrix(examples), self._hold_out(examples.y[:, 0], seed)
        binary = indicators.shape[1] == 2
        signs, loss = 2 * indicators[:, binary:] - 1, choices[self.loss]
        forest, findings = self._boost_and_stop(examples, signs, loss, folds, seed)
        if binary and self.loss != "hinge":
            scale = 2.0 if self.loss == "exponential" else 1.0
        else:
            rows = np.any(folds, 0) if folds else np.ones(len(signs), bool)
            scores = np.zeros(signs.shape)
            if len(folds) > 1:  # the forest has seen every row, so others must score them
                for fold in folds:
                    n_rounds = findings["n_estimators_"]
                    blind = self._boost(examples, signs, loss, seed, n_rounds, rows=~fold).forest
                    scores[fold] = forest_scores(blind, examples.x[fold])
            else:
                scores[rows] = forest_scores(forest, examples.x[rows])
            weight = None if examples.weight is None else examples.weight[rows]
            scale = _fit_scale(scores[rows], indicators[rows], weight)
        link = Link("sigmoid" if binary else "softmax", scale, classifier=True)
        return replace(forest, link=link), findings

    def decision_function(self, X: Any) -> np.ndarray:
        """Give the raw scores: ``(n_rows,)`` for two classes, else ``(n_rows, n_classes)``."""
        x = self._encode(X)
        scores = forest_scores(self._levels()[0], x)
        return scores[:, 0] if scores.shape[1] == 1 else scores


def _fit_scale(scores: np.ndarray, indicators: np.ndarray, weight: np.ndarray | None) -> float:
    """Find the factor on the scores that gives the least log loss."""
    logits = np.hstack([0 * scores, scores]) if scores.shape[1] == 1 else scores
    # As in Platt's scaling, softened labels keep the factor finite when every row is right.
    truth = (len(scores) * indicators + 1) / (len(scores) + indicators.shape[1])

    def log_loss(log_scale: float) -> float:
        by_row = (truth * log_softmax(np.exp(log_scale) * logits, 1)).sum(1)
        return -float(np.average(by_row, weights=weight))

    return float(np.exp(minimize_scalar(log_loss, bounds=(-5, 5), method="bounded").x))
