"""A linear layer whose loss undoes the bias of missing features."""

import torch
from torch import Tensor, nn

from torchhdr.core.checks import (
    as_floats,
    check_counts,
    check_not_negative,
    check_observed,
    check_width,
)
from torchhdr.core.fitted import FittedModule, FixedDtypeModule, fitting
from torchhdr.online.batches import as_batch
from torchhdr.online.conditional import ConditionalLinear, in_data_units
from torchhdr.online.moments import (
    Moments,
    carry_over,
    check_feature_count,
    inverse_rates,
    mask_noise,
    rates_have_moved,
)

_REFRESH_GROWTH = 1.125
_FLOOR_IN_STANDARD_ERRORS = 0.75


def debiased_loss(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor, rates: Tensor) -> Tensor:
    """Estimate half the mean squared error that complete rows would give, summed over targets.

    Each product of two cells is divided by the chance that both are observed, so the value and
    its gradient are unbiased over the masks (Sportisse et al., 2020). It may be negative.

    Shape:
        x: ``(n_rows, n_features)``, with NaN for missing
        y: ``(n_rows, n_targets)``
        weight, bias: ``(n_targets, n_features)`` and ``(n_targets,)``
        rates: ``(n_features,)``, the chance that each feature is observed, if masks are
            independent; or ``(n_features, n_features)``, the chance for each pair

    Example:
        >>> x, y = torch.tensor([[2.0], [torch.nan]]), torch.full((2, 1), 2.0)
        >>> debiased_loss(x, y, torch.ones(1, 1), torch.zeros(1), torch.tensor([0.5]))
        tensor(0.)
    """
    x, inverse = x.masked_fill(x.isnan(), 0.0), inverse_rates(rates)
    own = inverse if rates.ndim == 1 else inverse.diagonal()
    scores, offset = x @ (weight * own).T, bias - y
    if rates.ndim == 1:
        square = scores.square().sum() - (x.square().sum(0) * own * (own - 1) * weight**2).sum()
    else:
        square = (weight @ (x.T @ x * inverse) * weight).sum()
    return (square + (offset * (2 * scores + offset)).sum()) / (2 * len(x))


class RunningStatistics(FixedDtypeModule):
    """The moments of the rows so far, and what was last derived from them, in float64."""

    centre: Tensor  # (n_features + n_targets,)
    scale: Tensor
    precision: Tensor  # (n_features, n_features)
    lift: Tensor  # the same shape: a ridge on the directions that masks leave undetermined
    noise: Tensor  # (n_targets,)
    largest_curvature: Tensor  # ()
    refreshed_at: Tensor  # (), a number of rows

    def __init__(self, n_features: int, n_targets: int) -> None:
        super().__init__()
        size = n_features + n_targets
        buffers = Moments.empty(size)._asdict() | {
            "centre": torch.zeros(size),
            "scale": torch.ones(size),
            "precision": torch.eye(n_features),
            "lift": torch.zeros(n_features, n_features),
            "noise": torch.ones(n_targets),
            "largest_curvature": torch.ones(()),
            "refreshed_at": torch.zeros(()),
        }
        for name, value in buffers.items():
            self.register_buffer(name, value.double())

    @property
    def moments(self) -> Moments:
        """The sums."""
        return Moments._make(getattr(self, name) for name in Moments._fields)

    def add(self, x: Tensor, y: Tensor) -> None:
        """Count more rows."""
        for name, value in self.moments.updated(x, y)._asdict().items():
            setattr(self, name, value)

    def standardize(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Centre and scale features and targets."""
        rows = (torch.cat([x.double(), y.double()], 1) - self.centre) / self.scale
        return rows[:, : x.shape[1]], rows[:, x.shape[1] :]

    def rates_for(self, x: Tensor) -> Tensor:
        """Give the rate of each pair of features: the running one, unless these rows belie it."""
        d, seen = x.shape[1], x.isnan().logical_not().double()
        rates = self.moments.rates[:d, :d]
        moved = rates_have_moved(rates.diagonal(), seen.mean(0), len(x))
        return seen.T @ seen / len(x) if moved else rates

    def is_stale(self) -> bool:
        """Tell whether the rows have grown by an eighth, or a column has left its units."""
        moments = self.moments
        if moments.n_rows >= _REFRESH_GROWTH * self.refreshed_at:
            return True
        centre, scale = moments.standardization()
        return bool((scale + (centre - self.centre).abs() > 2 * self.scale).any())

    def refresh(self, table_size: int | None) -> None:
        """Derive the rest from the sums, which hold at most ``table_size`` distinct rows."""
        moments, d = self.moments, len(self.precision)
        self.refreshed_at = moments.counts[-1, -1].clone()
        share = min(1.0, (table_size or moments.n_rows) / moments.n_rows)
        moments = Moments(moments.origin, *(share * sums for sums in moments[1:]))
        solved = ConditionalLinear.from_moments(moments, d)
        self.centre, self.scale, self.precision, _, self.noise = solved

        values, vectors = torch.linalg.eigh(moments.second_moments()[:d, :d])
        errors = mask_noise(moments.rates.diagonal()[:d]) / moments.counts[-1, -1]
        # The median, so that one rare column does not set the floor of all the others.
        errors = d * errors.median() + errors @ vectors.square()
        floor = values.abs().maximum(_FLOOR_IN_STANDARD_ERRORS * errors.sqrt())
        self.lift = vectors * (floor - values) @ vectors.T
        self.largest_curvature = floor.max().clamp(min=1.0)


class DebiasedLinear(FittedModule):
    """Linear regression on rows with holes, whose coefficients converge to those of full rows.

    Train it by :meth:`loss`, with any optimizer. As BatchNorm does, it keeps running statistics
    in training mode: means, scales, and the rate at which each pair of columns is observed.
    ``weight`` and ``bias`` are in standard units, so one learning rate suits any data;
    :meth:`coefficients` gives them in the data's. Cells must be missing completely at random.

    Calling it replaces each hole by its expectation given the row's other cells.

    Args:
        n_features: If 0, the module is empty until it loads a state dict.
        n_targets: The number of outputs.
        penalty: The loss gains ``penalty / 2`` times the squared standardized weights.
        table_size: The number of distinct rows, if they will be passed more than once. Repeats
            bring the same masks again, so they must not be taken for new evidence.

    Shape:
        input: ``(*, n_features)``, with NaN for missing
        output: ``(*, n_targets)``

    Example:
        >>> x = 5 + torch.randn(8000, 2, generator=torch.Generator().manual_seed(0))
        >>> y = x @ torch.tensor([2.0, -1.0])
        >>> x[::3, 0] = torch.nan
        >>> model = DebiasedLinear(2)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> for batch in zip(x.split(100), y.split(100)):
        ...     optimizer.zero_grad()
        ...     model.loss(*batch).backward()
        ...     optimizer.step()
        >>> model.coefficients()[0].round().tolist()
        [[2.0, -1.0]]
    """

    def __init__(
        self,
        n_features: int = 0,
        n_targets: int = 1,
        *,
        penalty: float = 0.0,
        table_size: int | None = None,
    ) -> None:
        super().__init__()
        check_feature_count(n_features)
        check_counts(n_targets=n_targets, table_size=table_size)
        check_not_negative(penalty=penalty, n_features=n_features)
        self.penalty, self.table_size = penalty, table_size
        self.weight = nn.Parameter(torch.zeros(n_targets, n_features))
        self.bias = nn.Parameter(torch.zeros(n_targets))
        self.statistics = RunningStatistics(n_features, n_targets)

    @property
    def n_features(self) -> int:
        """The width of the input."""
        return self.weight.shape[1]

    def coefficients(self) -> tuple[Tensor, Tensor]:
        """Give the weights and the intercepts in the units of the data, in float64."""
        self.check_observed()
        centre, scale = self.statistics.centre, self.statistics.scale
        weight, intercept = in_data_units(self.weight.detach().double(), centre, scale)
        return weight, intercept + scale[self.n_features :] * self.bias.detach()

    def check_observed(self) -> None:
        """Raise if some column has had no value yet."""
        unobserved = self.statistics.moments.origin[: self.n_features].isnan()
        check_observed(unobserved.nonzero().flatten().tolist())

    def forward(self, x: Tensor) -> Tensor:
        return self.mean_and_variance(x)[0]

    def mean_and_variance(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Give each target's mean and variance, given the cells that a row has."""
        check_width(x := as_floats(x), self.n_features)
        known, d = self.statistics, self.n_features
        model = ConditionalLinear(
            known.centre, known.scale, known.precision, self.weight.double(), known.noise
        )
        mean, variance = model.predict(x.reshape(-1, d).double())
        mean, shape = mean + known.scale[d:] * self.bias, (*x.shape[:-1], len(self.bias))
        dtype = torch.promote_types(x.dtype, self.weight.dtype)
        return mean.to(dtype).view(shape), variance.to(dtype).view(shape)

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        """Give :func:`debiased_loss` in standard units; in training mode, observe the rows first.

        Where features are so collinear that the masks' noise could make the loss fall without
        end, a ridge is added in those directions alone. It vanishes as rows arrive.
        """
        x, y = as_batch(x, y, self.n_features, len(self.bias))
        if self.training:
            self.observe(x, y)
        if not self.statistics.refreshed_at:
            raise RuntimeError("This module has seen no rows. Call train(), or observe(x, y).")
        # Copies, so that a later refresh leaves this loss's graph valid.
        weight, bias = (part.to(torch.float64, copy=True) for part in (self.weight, self.bias))
        x, y = self.statistics.standardize(x, y)
        return self.loss_at(weight, bias, x, y, self.statistics.rates_for(x)).to(self.weight.dtype)

    def loss_at(self, weight: Tensor, bias: Tensor, x: Tensor, y: Tensor, rates: Tensor) -> Tensor:
        """Give the loss of other parameters, on rows in standard units."""
        ridge = (weight * (weight @ self.statistics.lift + self.penalty * weight)).sum() / 2
        return ridge + debiased_loss(x, y, weight, bias, rates)

    @fitting()
    def observe(self, x: Tensor, y: Tensor) -> None:
        """Add rows to the running statistics, and :meth:`refresh` if much has changed."""
        self.statistics.add(*as_batch(x, y, self.n_features, len(self.bias)))
        if self.statistics.is_stale():
            self.refresh()

    @fitting()
    def refresh(self) -> None:
        """Bring the standard units and the law of the holes up to date, keeping the slopes."""
        old_scale = self.statistics.scale
        self.statistics.refresh(self.table_size)
        self.weight.mul_(carry_over(old_scale, self.statistics.scale, self.n_features))
