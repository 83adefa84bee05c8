"""The losses of proximal boosting: their values, proximal residuals and best constants.

Classes are -1 and +1. Everything is per row: the step is not divided by the number of rows.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, wrightomega

_LONGEST_NEWTON_STEP = 8.0  # where a leaf has no curvature, the step would be unbounded
_MAX_ITERATIONS, _TOLERANCE = 100, 1e-12


class Loss:
    """A convex loss of a score."""

    def __call__(self, y: np.ndarray, score: np.ndarray) -> np.ndarray:
        """Give each row's loss."""
        raise NotImplementedError

    def residual(self, y: np.ndarray, score: np.ndarray, step: float) -> np.ndarray:
        """Give ``(prox(score) - score) / step``, which tends to minus the gradient at step 0."""
        raise NotImplementedError

    def shifts(
        self, y: np.ndarray, score: np.ndarray, weight: np.ndarray | None, leaf: np.ndarray
    ) -> np.ndarray:
        """Give the best constant to add in each leaf, numbered from 0; 0 in an empty one."""
        raise NotImplementedError

    def start(self, y: np.ndarray, weight: np.ndarray | None) -> float:
        """Give the best constant score."""
        return float(self.shifts(y, np.zeros(len(y)), weight, np.zeros(len(y), np.intp))[0])

    def unit(self, y: np.ndarray) -> float:
        """Give the unit of a proximal step, so that the fit does not depend on that of ``y``."""
        return 1.0


class Squared(Loss):
    """Half the squared error."""

    def __call__(self, y: np.ndarray, score: np.ndarray) -> np.ndarray:
        return np.asarray(np.square(y - score) / 2)

    def residual(self, y: np.ndarray, score: np.ndarray, step: float) -> np.ndarray:
        return np.asarray((y - score) / (1 + step))

    def shifts(
        self, y: np.ndarray, score: np.ndarray, weight: np.ndarray | None, leaf: np.ndarray
    ) -> np.ndarray:
        return leaf_means(y - score, weight, leaf)


@dataclass(frozen=True)
class Pinball(Loss):
    """The loss of a quantile, times ``scale``. The absolute loss is ``Pinball(0.5, 2)``."""

    quantile: float
    scale: float = 1.0

    def __call__(self, y: np.ndarray, score: np.ndarray) -> np.ndarray:
        error = self.scale * (y - score)
        return np.asarray(np.maximum(self.quantile * error, (self.quantile - 1) * error))

    def residual(self, y: np.ndarray, score: np.ndarray, step: float) -> np.ndarray:
        slopes = self.scale * (self.quantile - 1), self.scale * self.quantile
        return np.asarray(np.clip((y - score) / step, *slopes))

    def shifts(
        self, y: np.ndarray, score: np.ndarray, weight: np.ndarray | None, leaf: np.ndarray
    ) -> np.ndarray:
        return leaf_quantiles(y - score, weight, leaf, np.full(leaf.max() + 1, self.quantile))

    def unit(self, y: np.ndarray) -> float:
        distances = np.abs(y - np.median(y))
        return float(np.median(distances[distances > 0])) if distances.any() else 1.0


class Hinge(Loss):
    """``max(0, 1 - y * score)``."""

    def __call__(self, y: np.ndarray, score: np.ndarray) -> np.ndarray:
        return np.asarray(np.maximum(1 - y * score, 0))

    def residual(self, y: np.ndarray, score: np.ndarray, step: float) -> np.ndarray:
        return np.asarray(y * np.clip((1 - y * score) / step, 0, 1))

    def shifts(
        self, y: np.ndarray, score: np.ndarray, weight: np.ndarray | None, leaf: np.ndarray
    ) -> np.ndarray:
        # The slope starts at minus the weight of the positives, and rises at each row's kink.
        return leaf_quantiles(y - score, weight, leaf, leaf_means(y > 0, weight, leaf))


class Logistic(Loss):
    """``log(1 + exp(-y * score))``. A leaf takes one Newton step."""

    def __call__(self, y: np.ndarray, score: np.ndarray) -> np.ndarray:
        return np.asarray(np.logaddexp(0, -y * score))

    def residual(self, y: np.ndarray, score: np.ndarray, step: float) -> np.ndarray:
        margin = y * score
        # Newton's method converges monotonically from the bracket's point nearest the inflection.
        moved = np.clip(0, margin, margin + step * expit(-margin))
        for _ in range(_MAX_ITERATIONS):
            slope = expit(-moved)
            change = (moved - margin - step * slope) / (1 + step * slope * (1 - slope))
            moved -= change
            if np.abs(change).max() < _TOLERANCE**0.5:  # the error left is about its square
                break
        return np.asarray(y * expit(-moved))

    def shifts(
        self, y: np.ndarray, score: np.ndarray, weight: np.ndarray | None, leaf: np.ndarray
    ) -> np.ndarray:
        slope = expit(-y * score)
        return _newton_steps(y * slope, slope * (1 - slope), weight, leaf)

    def start(self, y: np.ndarray, weight: np.ndarray | None) -> float:
        share = float(np.clip(np.average(y > 0, weights=weight), 1e-9, 1 - 1e-9))
        return math.log(share / (1 - share))


class Exponential(Loss):
    """``exp(-y * score)``. A leaf takes one Newton step."""

    def __call__(self, y: np.ndarray, score: np.ndarray) -> np.ndarray:
        return np.asarray(np.exp(np.minimum(-y * score, 500)))

    def residual(self, y: np.ndarray, score: np.ndarray, step: float) -> np.ndarray:
        # The move d solves d * exp(d) = step * exp(-margin).
        return np.asarray(y * wrightomega(math.log(step) - y * score) / step)

    def shifts(
        self, y: np.ndarray, score: np.ndarray, weight: np.ndarray | None, leaf: np.ndarray
    ) -> np.ndarray:
        slope = self(y, score)
        return _newton_steps(y * slope, slope, weight, leaf)

    def start(self, y: np.ndarray, weight: np.ndarray | None) -> float:
        return Logistic().start(y, weight) / 2


def leaf_means(values: np.ndarray, weight: np.ndarray | None, leaf: np.ndarray) -> np.ndarray:
    """Give each leaf's weighted mean."""
    totals = np.bincount(leaf, weight)
    sums = np.bincount(leaf, values if weight is None else weight * values)
    return np.asarray(sums / np.where(totals > 0, totals, 1))


def leaf_quantiles(
    values: np.ndarray, weight: np.ndarray | None, leaf: np.ndarray, levels: np.ndarray
) -> np.ndarray:
    """Give each leaf's smallest value that has that leaf's level of the weight at or below it."""
    counts, quantiles = np.bincount(leaf), np.zeros(len(levels))
    # Narrow integers are sorted by radix, in linear time.
    order = leaf.astype(np.min_scalar_type(len(counts))).argsort(kind="stable")
    values, stops = values[order], counts.cumsum()
    for index in np.flatnonzero(counts).tolist():
        rows = slice(stops[index] - counts[index], stops[index])
        own = values[rows]
        if weight is None:
            rank = max(math.ceil(levels[index] * len(own)) - 1, 0)
            own.partition(rank)
        else:
            ascending = own.argsort()
            own, totals = own[ascending], weight[order[rows]][ascending].cumsum()
            rank = min(int(totals.searchsorted(levels[index] * totals[-1])), len(own) - 1)
        quantiles[index] = own[rank]
    return quantiles


def _newton_steps(
    descent: np.ndarray, curvature: np.ndarray, weight: np.ndarray | None, leaf: np.ndarray
) -> np.ndarray:
    steps = leaf_means(descent, weight, leaf) / leaf_means(curvature, weight, leaf).clip(1e-150)
    return np.asarray(steps.clip(-_LONGEST_NEWTON_STEP, _LONGEST_NEWTON_STEP))
