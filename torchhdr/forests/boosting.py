"""Proximal boosting (Fouillen, Boyer and Sangnier, 2022)."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Literal, NamedTuple, get_args

import numpy as np

from torchhdr.core.checks import check_choice
from torchhdr.forests.growers import BinnedTrees, ExactSplitTrees
from torchhdr.forests.losses import Loss, leaf_means
from torchhdr.forests.predict import find_leaves
from torchhdr.trees.forest import Forest

Variant = Literal["plain", "residual", "accelerated"]
VARIANTS: tuple[Variant, ...] = get_args(Variant)


class Boosted(NamedTuple):
    """The forest of the round that was kept, and the mean loss after every round that ran."""

    forest: Forest
    losses: list[float]  # on the held-out rows, or without any, on the training rows


def boost(
    x: np.ndarray,
    y: np.ndarray,
    weight: np.ndarray | None = None,
    *,
    loss: Loss,
    variant: Variant = "plain",
    proximal_step: float = 1.0,
    learning_rate: float | None = 0.1,
    n_rounds: int = 100,
    depth: int = 3,
    min_rows: int = 1,
    max_bins: int | None = 256,
    held_out: np.ndarray | None = None,
    patience: int | None = None,
    seed: int = 0,
) -> Boosted:
    """Fit trees, one after another, to the loss's proximal residuals.

    Args:
        x: ``(n_rows, n_features)``.
        y: ``(n_rows, n_outputs)``; each round grows a tree for each output.
        weight: ``(n_rows,)``.
        variant: "residual" carries what a tree missed over to the next round's residuals.
            "accelerated" adds Nesterov's momentum.
        proximal_step: In the loss's own :meth:`Loss.unit`.
        learning_rate: The factor on each leaf's best constant. If None there is no such search:
            a tree counts with the proximal step, which falls as the root of the round.
        min_rows: The fewest rows in a leaf.
        max_bins: The bins of each column, for XGBoost's trees; None for scikit-learn's.
        held_out: ``(n_rows,)``, true for rows that only judge. The best round on them is kept;
            without any, the best on the training rows.
        patience: Stop after this many rounds without a better loss.
    """
    check_choice("variant", variant, VARIANTS)
    training = judged = slice(None)
    if held_out is not None:
        order, n_training = held_out.argsort(kind="stable"), np.count_nonzero(~held_out)
        x, y, weight = x[order], y[order], None if weight is None else weight[order]
        training, judged = slice(n_training), slice(n_training, None)
    x, targets = np.require(x, np.float64, ["C", "W"]), np.ascontiguousarray(y.T)
    own_weight = None if weight is None else weight[training] / weight[training].mean()
    grow: Callable[[np.ndarray], Forest] = (
        ExactSplitTrees(x[training], own_weight, depth=depth, min_rows=min_rows, seed=seed)
        if max_bins is None
        else BinnedTrees(x[training], own_weight, depth=depth, min_rows=min_rows, max_bins=max_bins)
    )

    def rounds(y: np.ndarray, start: float) -> Iterator[tuple[Forest, np.ndarray]]:
        """Boost one output; give each new tree, and the scores of all rows after it."""
        scores = ahead = np.full(len(x), start)
        missed, first_step = np.zeros(len(y)), proximal_step * loss.unit(y)
        for number, momentum in enumerate(_momenta(), 1):
            step = first_step / math.sqrt(number if learning_rate is None else 1)
            target = loss.residual(y, ahead[training], step) + missed
            tree = grow(target)
            leaves = find_leaves(tree, x)[:, 0].astype(np.intp)
            leaf = leaves[training]
            if variant == "residual":
                missed = target - leaf_means(target, own_weight, leaf)[leaf]
            if learning_rate is None:
                shifts = step * leaf_means(target, own_weight, leaf)
            else:
                shifts = learning_rate * loss.shifts(y, ahead[training], own_weight, leaf)
            value = np.zeros(len(tree.feature))
            value[: len(shifts)] = shifts
            previous, scores = scores, ahead + value.take(leaves)
            ahead = scores + momentum * (scores - previous) if variant == "accelerated" else scores
            yield replace(tree, value=value[:, None]), scores

    base = np.array([loss.start(target, own_weight) for target in targets[:, training]])
    trees: list[Forest] = []
    losses: list[float] = []
    best = 0
    for results in islice(zip(*map(rounds, targets[:, training], base), strict=True), n_rounds):
        trees += [tree for tree, _ in results]
        pairs = zip(targets, results, strict=True)
        by_row = sum(loss(target[judged], scores[judged]) for target, (_, scores) in pairs)
        mean = np.average(by_row, weights=None if weight is None else weight[judged])
        losses.append(float(mean) / len(targets))
        best = len(losses) - 1 if losses[-1] < losses[best] else best
        if patience is not None and len(losses) - 1 - best >= patience:
            break
    factors = _momentum_factors(best + 1) if variant == "accelerated" else np.ones(best + 1)
    kept = zip(trees, factors.repeat(len(targets)), strict=False)
    forest = Forest.join(*(replace(tree, value=factor * tree.value) for tree, factor in kept))
    groups = np.tile(np.arange(len(targets)), best + 1)
    return Boosted(replace(forest, tree_group=groups, base=base), losses)


def _momenta() -> Iterator[float]:
    current = 1.0
    while True:
        following = (1 + math.sqrt(1 + 4 * current**2)) / 2
        yield (current - 1) / following
        current = following


def _momentum_factors(n_rounds: int) -> np.ndarray:
    """Give each tree's coefficient after that many rounds, since momentum keeps adding to it."""
    factors = np.ones(n_rounds)
    for index, momentum in reversed(list(enumerate(islice(_momenta(), n_rounds - 1)))):
        factors[index] += momentum * factors[index + 1]
    return factors
