"""A linear model for each pattern of missing cells (Ayme et al., 2022)."""

from typing import Literal, NamedTuple, Self, get_args

import torch
from torch import Tensor
from torch.nn import functional

from torchhdr.online.conditional import ConditionalLinear
from torchhdr.online.group_ridge import GroupRidge

Rule = Literal["shrink", "paper"]
RULES: tuple[Rule, ...] = get_args(Rule)

_MAX_GRAM_NUMBERS = 2**28
_NUMBERS_PER_CHUNK = 2**20


class PatternFits(NamedTuple):
    """Weights in standard units, which add to a shared fit for the patterns that have some."""

    shared: Tensor  # (1 + 2 n_features, n_targets): on a 1, the completed row, and its mask
    patterns: Tensor  # (n_patterns, n_features), true where missing
    weights: Tensor  # (n_patterns, 1 + n_features, n_targets): on a 1 and the observed cells

    @classmethod
    def fit(
        cls, base: ConditionalLinear, x: Tensor, y: Tensor, rule: Rule, threshold: float
    ) -> Self:
        """Fit the patterns that more than the share ``threshold`` of the rows have.

        The paper's rule is least squares on each, and the mean of the target elsewhere. The
        other corrects ``base`` twice by ridge regression, once for all rows and then by pattern.
        """
        d, missing = x.shape[1], x.isnan()
        residual = (y - base.centre[d:]) / base.scale[d:]
        shared = x.new_zeros(1 + 2 * d, y.shape[1])
        if rule == "shrink":
            rows = _shared_rows(base, x)
            shared[1 : 1 + d] = base.weight.T
            ridge = GroupRidge(
                rows, residual - rows @ shared, x.new_zeros(len(x), dtype=torch.long)
            )
            shared += ridge.solve(ridge.best_penalty())[0]
            residual = residual - rows @ shared

        group = number_patterns(missing)
        frequent = group.bincount().to(x) / len(x) > threshold
        n_fits, kept = int(frequent.sum()), frequent[group]
        if n_fits * (d + 1) ** 2 > max(_MAX_GRAM_NUMBERS, 2 * x.numel()):
            raise ValueError(f"{n_fits:,} patterns of {d} columns are too many. Raise threshold.")
        patterns = missing.new_zeros(n_fits, d)
        if not n_fits:
            return cls(shared, patterns, x.new_zeros(0, 1 + d, y.shape[1]))
        group = (frequent.cumsum(0) - 1)[group[kept]]
        patterns[group] = missing[kept]
        ridge = GroupRidge(_own_rows(base, x[kept]), residual[kept], group)
        penalty = ridge.best_penalty() if rule == "shrink" else y.new_zeros(y.shape[1])
        return cls(shared, patterns, ridge.solve(penalty))

    def predict(self, base: ConditionalLinear, x: Tensor) -> Tensor:
        """Give ``(n_rows, n_targets)``, in the units of the data."""
        n_fits, d = self.patterns.shape
        group = number_patterns(torch.cat([self.patterns, x.isnan()]))
        place = torch.full_like(group, n_fits)  # a last, empty fit serves the other patterns
        place[group[:n_fits]] = torch.arange(n_fits, device=x.device)
        weights = functional.pad(self.weights, (0, 0, 0, 0, 0, 1))
        size, parts = max(1, _NUMBERS_PER_CHUNK // weights[0].numel()), []
        for rows, own in zip(x.split(size), place[group[n_fits:]].split(size), strict=True):
            values = (_own_rows(base, rows)[:, :, None] * weights[own]).sum(1)
            if self.shared.any():
                values += _shared_rows(base, rows) @ self.shared
            parts.append(values)
        return base.centre[d:] + base.scale[d:] * torch.cat(parts)


def number_patterns(missing: Tensor) -> Tensor:
    """Number the distinct rows of a mask from 0 up."""
    # Sorting integers is far faster than sorting rows, so 31 columns at a time join the number.
    group = missing.new_zeros(len(missing), dtype=torch.long)
    for columns in missing.split(31, 1):
        for column in columns.T:
            group = 2 * group + column
        group = group.unique(return_inverse=True)[1]
    return group


def pattern_complexity(missing: Tensor, threshold: float) -> float:
    """Sum, over the patterns, the lesser of each one's share of the rows and ``threshold``.

    The paper bounds the excess risk of its rule by this quantity, up to a logarithm.

    Example:
        >>> pattern_complexity(torch.tensor([[True], [False], [False], [False]]), 0.5)
        0.75
    """
    shares = number_patterns(missing).bincount().double() / len(missing)
    return float(shares.clamp(max=threshold).sum())


def _own_rows(base: ConditionalLinear, x: Tensor) -> Tensor:
    return functional.pad(base.standardize(x).nan_to_num(0.0), (1, 0), value=1.0)


def _shared_rows(base: ConditionalLinear, x: Tensor) -> Tensor:
    return torch.cat([torch.ones_like(x[:, :1]), base.complete(x)[0], x.isnan()], 1)
