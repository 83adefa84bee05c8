"""Proximal boosting as scikit-learn estimators."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from torchhdr.core.checks import check_choice, check_not_negative, check_positive
from torchhdr.estimators.forest import ForestEstimator, check_counts, target_matrix
from torchhdr.estimators.supervised import Classifier, Examples, Regressor
from torchhdr.forests import losses
from torchhdr.forests.boosting import VARIANTS, Variant, boost
from torchhdr.forests.predict import forest_scores
from torchhdr.trees.forest import Forest
from torchhdr.trees.link import Link

_LEARNING_RATES = {"plain": 0.1, "residual": 0.1, "accelerated": 0.01}
_FEWEST_HELD_OUT = 10  # fewer rows would stop training at random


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
        for check in (check_positive, check_not_negative):  # the second refuses infinity
            check(proximal_step=self.proximal_step, learning_rate=self.learning_rate)
        counts = ("n_estimators", "max_depth", "min_samples_leaf", "max_bins", "patience")
        check_counts(**{name: getattr(self, name) for name in counts})
        if self.max_bins == 1:
            raise ValueError("max_bins must be at least 2, or None; got 1.")
        if not 0 < self.validation_fraction < 1:
            raise ValueError(
                f"validation_fraction must be between 0 and 1; got {self.validation_fraction}."
            )
        if not self.line_search and self.learning_rate is not None:
            raise ValueError("Without line_search there is no learning_rate: set proximal_step.")

    def _hold_out(self, strata: np.ndarray, seed: int) -> np.ndarray | None:
        """Choose the same share of each stratum, rounded down so that none leaves training."""
        if self.patience is None:
            return None
        order = np.lexsort([np.random.default_rng(seed).random(len(strata)), strata])
        _, first, counts = np.unique(strata[order], return_index=True, return_counts=True)
        held_out = np.zeros(len(strata), bool)
        ends = first + (self.validation_fraction * counts).astype(int)
        held_out[order] = np.arange(len(strata)) < ends.repeat(counts)
        return held_out if held_out.sum() >= _FEWEST_HELD_OUT else None

    def _boost(
        self,
        examples: Examples,
        y: np.ndarray,
        loss: losses.Loss,
        held_out: np.ndarray | None,
        seed: int,
    ) -> tuple[Forest, dict[str, Any]]:
        rate = self.learning_rate or _LEARNING_RATES[self.variant]
        forest, history = boost(
            examples.x,
            y,
            examples.weight,
            loss=loss,
            variant=self.variant,
            proximal_step=self.proximal_step,
            learning_rate=rate if self.line_search else None,
            n_rounds=self.n_estimators,
            depth=self.max_depth,
            min_rows=self.min_samples_leaf,
            max_bins=self.max_bins,
            held_out=held_out,
            patience=self.patience,
            seed=seed,
        )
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
        validation_fraction: The share of rows held out. Under 10 rows, none are.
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
        held_out = self._hold_out(np.zeros(len(examples.y)), seed)
        return self._boost(examples, examples.y, choices[self.loss], held_out, seed)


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
        indicators, held_out = target_matrix(examples), self._hold_out(examples.y[:, 0], seed)
        binary = indicators.shape[1] == 2
        signs = 2 * indicators[:, binary:] - 1
        forest, findings = self._boost(examples, signs, choices[self.loss], held_out, seed)
        if binary and self.loss != "hinge":
            scale = 2.0 if self.loss == "exponential" else 1.0
        else:
            rows = slice(None) if held_out is None else held_out
            weight = None if examples.weight is None else examples.weight[rows]
            scale = _fit_scale(forest_scores(forest, examples.x[rows]), indicators[rows], weight)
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
