"""Proximal boosting as scikit-learn estimators."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np

from torchhdr.core.checks import check_choice, check_counts, check_positive, check_shares
from torchhdr.estimators.forest import ForestEstimator, Grown, order_levels, target_matrix
from torchhdr.estimators.supervised import Classifier, Examples, Regressor
from torchhdr.forests import losses
from torchhdr.forests.boosting import VARIANTS, Variant, boost
from torchhdr.forests.predict import forest_scores
from torchhdr.forests.stopping import Validation, hold_out
from torchhdr.trees.forest import Forest
from torchhdr.trees.link import Link

_LEARNING_RATES = {"plain": 0.1, "residual": 0.1, "accelerated": 0.01}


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

    def _boost(
        self,
        examples: Examples,
        y: np.ndarray,
        strata: np.ndarray,
        loss: losses.Loss,
        seed: int,
        link: Callable[[Validation, Forest], Link] = lambda *_: Link(),
    ) -> Grown:
        rate = self.learning_rate or _LEARNING_RATES[self.variant]
        run = partial(
            boost,
            loss=loss,
            variant=self.variant,
            proximal_step=self.proximal_step,
            learning_rate=rate if self.line_search else None,
            depth=self.max_depth,
            min_rows=self.min_samples_leaf,
            max_bins=self.max_bins,
            patience=self.patience,
            seed=seed,
        )

        def encode(held_out: np.ndarray | None) -> np.ndarray:
            return order_levels(examples, held_out, seed=seed).x

        folds = [] if self.patience is None else hold_out(strata, self.validation_fraction, seed)
        validation = Validation(run, encode, y, examples.weight, folds)
        forest, history = validation.run(self.n_estimators)
        return Grown(
            replace(forest, link=link(validation, forest)),
            order_levels(examples, validation.held_out).schema,
            {"n_estimators_": forest.n_trees // y.shape[1], "losses_": history},
        )


class ProximalBoostingRegressor(Regressor, _BoostingEstimator):
    """Boosting on proximal residuals, which stay informative where a loss has a kink.

    Args:
        loss: "squared" for the mean, "absolute" for the median, "pinball" for a quantile.
        quantile: For "pinball"; if None, 0.5.
        variant: "plain"; "residual", which carries what a tree missed over to the next round;
            or "accelerated", which adds momentum.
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

    def _grow(self, examples: Examples, seed: int) -> Grown:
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
        strata = np.zeros(len(examples.y))
        return self._boost(examples, examples.y, strata, choices[self.loss], seed)


class ProximalBoostingClassifier(Classifier, _BoostingEstimator):
    """Proximal boosting for classes.

    Other arguments, and the attributes, are as in :class:`ProximalBoostingRegressor`.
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

    def _grow(self, examples: Examples, seed: int) -> Grown:
        self._check_options()
        choices = {
            "logistic": losses.Logistic(),
            "hinge": losses.Hinge(),
            "exponential": losses.Exponential(),
        }
        check_choice("loss", self.loss, choices)
        indicators = target_matrix(examples)
        binary = indicators.shape[1] == 2
        signs = 2 * indicators[:, binary:] - 1

        def link(validation: Validation, forest: Forest) -> Link:
            if binary and self.loss != "hinge":
                scale = 2.0 if self.loss == "exponential" else 1.0
            else:
                scale = validation.fit_scale(forest)
            return Link("sigmoid" if binary else "softmax", scale, classifier=True)

        return self._boost(examples, signs, examples.y[:, 0], choices[self.loss], seed, link)

    def decision_function(self, X: Any) -> np.ndarray:
        """Give the raw scores: ``(n_rows,)`` for two classes, else ``(n_rows, n_classes)``.

        ``X`` is as in :meth:`fit`.
        """
        x = self._encode(X)
        scores = forest_scores(self._levels()[0], x)
        return scores[:, 0] if scores.shape[1] == 1 else scores
