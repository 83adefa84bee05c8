"""What boosting decides on rows that it has not seen: when to stop, and how sure to be."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from torchhdr.forests.boosting import Boosted
from torchhdr.forests.predict import forest_scores
from torchhdr.trees.forest import Forest

_FEWEST_HELD_OUT = 20  # fewer rows would stop training at random
_N_FOLDS = 5


def hold_out(strata: np.ndarray, share: float, seed: int) -> list[np.ndarray]:
    """Mark the rows that judge: one set, or the folds of a small table, or none.

    Args:
        strata: ``(n_rows,)``, each row's class. None of them leaves training altogether.
        share: Of each stratum, for the one set.
        seed: Of the choice.
    """
    order = np.lexsort([np.random.default_rng(seed).random(len(strata)), strata])
    _, first, counts = np.unique(strata[order], return_index=True, return_counts=True)
    place, size = order.argsort(), counts.repeat(counts)
    ends = first + (share * counts).astype(int)
    held_out = place < ends.repeat(counts)[place]
    if held_out.sum() >= _FEWEST_HELD_OUT:
        return [held_out]
    spare = size[place] > 1
    if spare.sum() < 2 * _N_FOLDS:
        return []
    folds = ((place % _N_FOLDS == fold) & spare for fold in range(_N_FOLDS))
    return [fold for fold in folds if fold.any()]


@dataclass(frozen=True)
class Validation:
    """Boosting under the eye of held-out rows.

    Attributes:
        boost: :func:`torchhdr.forests.boosting.boost`, with its loss and options set.
        encode: Gives ``x`` without using the targets of the rows that it is told are held out.
        y, weight: As in :mod:`torchhdr.forests`.
        folds: From :func:`hold_out`.
    """

    boost: Callable[..., Boosted]
    encode: Callable[[np.ndarray | None], np.ndarray]
    y: np.ndarray
    weight: np.ndarray | None
    folds: list[np.ndarray]

    @property
    def held_out(self) -> np.ndarray | None:
        """The rows that the final forest does not see, if there are any."""
        return self.folds[0] if len(self.folds) == 1 else None

    def run(self, n_rounds: int) -> Boosted:
        """Stop within ``n_rounds`` on the one set, or train all rows for the folds' best round."""
        if len(self.folds) <= 1:
            return self._run(n_rounds, self.held_out)
        curves = [self._run(n_rounds, fold).losses for fold in self.folds]
        longest = max(map(len, curves))
        losses = np.mean([np.pad(curve, (0, longest - len(curve)), "edge") for curve in curves], 0)
        return Boosted(self._run(int(losses.argmin()) + 1, None).forest, losses.tolist())

    def fit_scale(self, forest: Forest) -> float:
        """Find the factor of least log loss on the scores of :meth:`run`'s ``forest``."""
        folds = self.folds or [np.ones(len(self.y), bool)]
        scores = np.zeros(self.y.shape)
        for fold in folds:
            x, blind = self.encode(fold if self.folds else None), forest
            if len(folds) > 1:  # the forest has seen every row, so others must score them
                n_rounds = forest.n_trees // self.y.shape[1]
                rows = x[~fold], self.y[~fold], self._weight_of(~fold)
                blind = self.boost(*rows, n_rounds=n_rounds).forest
            scores[fold] = forest_scores(blind, x[fold])
        judged = np.any(folds, 0)
        return _best_scale(scores[judged], self.y[judged] > 0, self._weight_of(judged))

    def _run(self, n_rounds: int, held_out: np.ndarray | None) -> Boosted:
        x = self.encode(held_out)
        return self.boost(x, self.y, self.weight, n_rounds=n_rounds, held_out=held_out)

    def _weight_of(self, rows: np.ndarray) -> np.ndarray | None:
        return None if self.weight is None else self.weight[rows]


def _best_scale(scores: np.ndarray, is_class: np.ndarray, weight: np.ndarray | None) -> float:
    if scores.shape[1] == 1:
        scores, is_class = np.hstack([0 * scores, scores]), np.hstack([~is_class, is_class])
    # As in Platt's scaling, softened labels keep the factor finite when every row is right.
    truth = (len(scores) * is_class + 1) / (len(scores) + is_class.shape[1])

    def log_loss(log_scale: float) -> float:
        by_row = (truth * log_softmax(np.exp(log_scale) * scores, 1)).sum(1)
        return -float(np.average(by_row, weights=weight))

    return float(np.exp(minimize_scalar(log_loss, bounds=(-5, 5), method="bounded").x))
