"""Proximal boosting (Fouillen, Boyer and Sangnier, 2022)."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count, islice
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

    Other arguments are as in :mod:`torchhdr.forests`.

    Args:
        loss: What to minimize, for each output by itself.
        variant: "residual" carries what a tree missed over to the next round's residuals.
            "accelerated" adds Nesterov's momentum, and drops it whenever it has raised the
            training loss (O'Donoghue and Candès, 2015). The paper keeps it, and diverges.
        proximal_step: In the loss's own :meth:`Loss.unit`.
        learning_rate: The factor on each leaf's best constant. If None there is no such search:
            a tree counts with the proximal step, which falls as the root of the round.
        n_rounds: The most rounds. Each grows a tree for each output.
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

    def rounds(y: np.ndarray, start: float) -> Iterator[tuple[Forest, np.ndarray, float]]:
        """Boost one output; give each new tree, all rows' scores after it, and the momentum."""
        scores = ahead = np.full(len(x), start)
        missed, first_step = np.zeros(len(y)), proximal_step * loss.unit(y)
        momenta, momentum, last_loss = _momenta(), 0.0, math.inf
        for number in count(1):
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
            ahead = scores
            if variant == "accelerated":
                own_loss = float(np.average(loss(y, scores[training]), weights=own_weight))
                if own_loss > last_loss:
                    momenta = _momenta()
                momentum, last_loss = next(momenta), own_loss
                ahead = scores + momentum * (scores - previous)
            yield replace(tree, value=value[:, None]), scores, momentum

    base = np.array([loss.start(target, own_weight) for target in targets[:, training]])
    trees: list[Forest] = []
    losses: list[float] = []
    momenta: list[tuple[float, ...]] = []
    best = 0
    by_output = map(rounds, targets[:, training], base, strict=True)
    for results in islice(zip(*by_output, strict=True), n_rounds):
        new_trees, new_scores, new_momenta = zip(*results, strict=True)
        trees += new_trees
        momenta.append(new_momenta)
        pairs = zip(targets, new_scores, strict=True)
        by_row = sum(loss(target[judged], scores[judged]) for target, scores in pairs)
        mean = np.average(by_row, weights=None if weight is None else weight[judged])
        losses.append(float(mean) / len(targets))
        best = len(losses) - 1 if losses[-1] < losses[best] else best
        if patience is not None and len(losses) - 1 - best >= patience:
            break
    kept = zip(trees, _momentum_factors(np.array(momenta[: best + 1])).ravel(), strict=False)
    forest = Forest.join(*(replace(tree, value=factor * tree.value) for tree, factor in kept))
    groups = np.tile(np.arange(len(targets)), best + 1)
    return Boosted(replace(forest, tree_group=groups, base=base), losses)


def _momenta() -> Iterator[float]:
    current = 1.0
    while True:
        following = (1 + math.sqrt(1 + 4 * current**2)) / 2
        yield (current - 1) / following
        current = following


def _momentum_factors(momenta: np.ndarray) -> np.ndarray:
    """Give each tree's coefficient after the last round, since momentum keeps adding to it."""
    factors = np.ones(momenta.shape)
    for index in reversed(range(len(momenta) - 1)):
        factors[index] += momenta[index] * factors[index + 1]
    return factors
