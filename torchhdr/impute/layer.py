"""Sinkhorn imputation as a learnable layer."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchhdr.core.checks import check_positive
from torchhdr.core.fitted import adopt_weights
from torchhdr.core.folds import ids_from_values
from torchhdr.core.gaussian import Gaussian, condition, fit_gaussian, invert, multiply
from torchhdr.impute.attention import Bank, Cells, DonorAttention
from torchhdr.impute.base import ImputationLayer, sample_for_fitting
from torchhdr.transport.divergence import sinkhorn_divergence

BANK_SIZE, N_STEPS, LEARNING_RATE = 2048, 200, 0.05
_BATCH_SIZE, _CELLS_PER_BATCH = 128, 2560
_N_FOLDS = 5
_EPSILON_PER_COLUMN = 0.03
_PAIR_DECAY = 0.3
_SAME_ROW = 0.01  # the mean squared distance within which a drifted row is taken for itself


class SinkhornLayer(ImputationLayer):
    """Fill holes in one forward pass: a Gaussian guess, refined by attention over a bank.

    Call :meth:`fit` beforehand, or use it as BatchNorm is used: unfitted, it updates its
    moments and its bank after each training batch, and so follows inputs that drift.
    Either way, add :meth:`loss` to the task's loss to train it with the rest of a network.

    **The bank holds up to ``bank_size`` training rows**, standardized, and so does any state
    dict or file made from the layer. Share one only where those rows may be shared.

    The loss is that of Muzellec, Josse, Boyer and Cuturi (2020), between batches, plus the
    error on cells hidden on purpose. Filling itself solves no transport problem, since a
    balanced plan would make a row's result depend on its batch.

    Args:
        n_features: The number of columns.
        bank_size: The most rows kept. Size and time per row stop growing there.
        sinkhorn_weight: The weight of the divergence in the loss.
        momentum: How far each training batch moves the moments of an unfitted layer.
        **options: ``append_mask``, ``categorical``, ``integer`` and ``clamp``, as in
            :class:`ImputationLayer`. Categorical columns need :meth:`fit`.

    Example:
        >>> x = torch.linspace(0, 1, 200)[:, None] * torch.tensor([1.0, 100.0])
        >>> layer = SinkhornLayer(2).fit(x)
        >>> layer(torch.tensor([[0.5, torch.nan]])).detach().round(decimals=-1)[0, 1]
        tensor(50.)
    """

    _settings = (*ImputationLayer._settings, "n_rows_seen")
    bank: Tensor  # (n_donors, width), standardized and completed
    lacking: Tensor  # (n_donors, width); an empty place lacks everything
    bank_ids: Tensor  # (n_donors,), by which training recognizes a row's own copy
    moments: Tensor  # (n_folds, width + 1, width + 1)

    def __init__(
        self,
        n_features: int,
        *,
        bank_size: int = BANK_SIZE,
        sinkhorn_weight: float = 0.3,
        momentum: float = 0.05,
        **options: Any,
    ) -> None:
        super().__init__(n_features, **options)
        check_positive(bank_size=bank_size)
        if not 0 < momentum <= 1 or not sinkhorn_weight >= 0:
            raise ValueError("momentum must lie in (0, 1], and sinkhorn_weight be at least 0.")
        self.bank_size, self.sinkhorn_weight, self.momentum = bank_size, sinkhorn_weight, momentum
        self.n_rows_seen = 0
        self.register_buffer("bank", torch.zeros(bank_size, n_features))
        self.register_buffer("lacking", torch.ones(bank_size, n_features, dtype=torch.bool))
        self.register_buffer("bank_ids", torch.full((bank_size,), -1))
        self.register_buffer("moments", torch.zeros(_N_FOLDS, n_features + 1, n_features + 1))
        self.ridge = nn.Parameter(torch.full((n_features,), -4.0))  # its logarithm
        self.attention = DonorAttention(n_features, torch.Generator().manual_seed(0))

    def parameter_groups(self, learning_rate: float = LEARNING_RATE) -> list[dict[str, Any]]:
        """Give the groups for ``torch.optim.AdamW``: what is particular to a column decays."""
        attention = self.attention
        particular = [attention.pair_weight, attention.column_weight, attention.column_mix]
        shared = [p for p in self.parameters() if not any(p is other for other in particular)]
        return [
            {"params": shared, "lr": learning_rate, "weight_decay": 0.0},
            {"params": particular, "lr": learning_rate, "weight_decay": _PAIR_DECAY},
        ]

    def _fit(self, x: Tensor, n_steps: int | None, generator: torch.Generator) -> None:
        x = sample_for_fitting(x, self.bank_size, generator)
        z, ids = self._encode(x), ids_from_values(x)
        gaussian = fit_gaussian(z)
        self.moments = gaussian.expected_moments(z, ids % _N_FOLDS, _N_FOLDS)
        donors = slice(self.bank_size)
        self.bank, self.lacking = gaussian.complete(z[donors]), z[donors].isnan()
        self.bank_ids, self.n_rows_seen, self.fitted = ids[donors].clone(), len(x), True
        adopt_weights(self.attention, DonorAttention(z.shape[1], generator).state_dict())
        adopt_weights(self, {"ridge": torch.full((z.shape[1],), -4.0)})

        n_steps = N_STEPS if n_steps is None else n_steps
        n_rows = min(_BATCH_SIZE, max(16, _CELLS_PER_BATCH // z.shape[1]))
        optimizer = torch.optim.AdamW(self.parameter_groups(), fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, max(1, n_steps))
        with torch.enable_grad():
            for _ in range(n_steps):
                rows = torch.randperm(len(z), generator=generator)[:n_rows].to(z.device)
                self._loss(z[rows], ids[rows], generator).backward()
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()

    def forward(self, x: Tensor) -> Tensor:
        if self.fitted or not self.training or not x.numel():
            return super().forward(x)
        first = self.n_rows_seen == 0
        if first:  # with no moments yet, holes would be filled with 0
            self._update(x)
        filled = super().forward(x)
        if not first:
            self._update(x)
        return filled

    def draw(self, x: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
        """Fill each hole with one donor's value instead of an average, for multiple imputation.

        The cells of a row tend to share a donor. ``generator`` is a CPU generator.
        """
        return self._apply_to_holes(x, partial(self._draw, generator=generator))

    def loss(self, x: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
        """Hide 15% of the observed cells, refill them, and score the result.

        No gradient reaches ``x``: earlier layers would learn to be easy to impute.
        """
        rows = self._rows(x).detach()
        with torch.autocast(x.device.type, enabled=False):
            return self._loss(self._encode(rows), ids_from_values(rows), generator)

    def _loss(self, z: Tensor, ids: Tensor, generator: torch.Generator | None) -> Tensor:
        hidden = self._hide(z, generator)
        # A row must not be its own donor, nor have shaped the Gaussian that fills it.
        others = Gaussian.from_moments(self.moments.sum(0) - self.moments)
        guess, cells = self._guess(z.masked_fill(hidden, torch.nan), hidden, others, ids % _N_FOLDS)
        barred = -1e6 * self._own_copies(z, ids).to(z.dtype)
        values = self.attention(cells, self._donors(), barred)
        n_hidden = max(1, len(values))
        loss = functional.smooth_l1_loss(values, z[hidden], reduction="sum") / n_hidden
        if not self.sinkhorn_weight or not len(values):
            return loss
        batch = guess.detach().index_put((cells.row, cells.column), values)[:_BATCH_SIZE]
        n_donors = min(max(1, self.n_rows_seen), len(self.bank))
        donors = self.bank[torch.randperm(n_donors, generator=generator)[:_BATCH_SIZE].to(z.device)]
        epsilon = _EPSILON_PER_COLUMN * z.shape[1]
        divergence = sinkhorn_divergence(batch, donors, epsilon=epsilon, tolerance=0.02)
        return loss + self.sinkhorn_weight * divergence * len(z) / n_hidden

    def _own_copies(self, z: Tensor, ids: Tensor) -> Tensor:
        same = ids[:, None] == self.bank_ids
        if self.fitted:
            return same
        seen, z = (~z.isnan()).to(z.dtype), z.nan_to_num(0.0)
        distance = z.square().sum(1, True) - 2 * z @ self.bank.T + seen @ self.bank.square().T
        return same | (distance < _SAME_ROW * seen.sum(1, True))

    def _donors(self) -> Bank:
        covariance = Gaussian.from_moments(self.moments.sum(0)).covariance
        correlation, partial = (
            _unit_diagonal(m) for m in (covariance, invert(_ridged(covariance)))
        )
        other = self.codec.source[:, None] != self.codec.source
        relevance = (correlation.square() + partial.abs() + 0.02) * other
        return Bank(self.bank, self.lacking, functional.normalize(relevance, p=1))

    def _guess(
        self, z: Tensor, wanted: Tensor, gaussians: Gaussian, which: Tensor
    ) -> tuple[Tensor, Cells]:
        precision = invert(_ridged(gaussians.covariance, self.ridge.exp()))
        law, missing = condition(z, gaussians.mean, precision, which), z.isnan()
        if torch.compiler.is_compiling():  # every cell, so that no shape depends on a value
            cell = torch.arange(z.shape[0] * z.shape[1], device=z.device)
            row, column = cell // z.shape[1], cell % z.shape[1]
            place = column
        else:
            row, column = wanted.nonzero().T
            place = missing.cumsum(1)[row, column] - 1
        width = law.columns.shape[1]
        links = law.covariance.flatten(0, 1).index_select(0, row * width + place)
        guess = law.mean.index_select(0, row)
        spread = torch.zeros_like(guess).scatter(1, law.columns[row], links)
        contrast = multiply(spread, precision, which[row])
        variance = links.gather(1, place[:, None])[:, 0]
        centre = gaussians.mean[which[row]]
        return law.mean, Cells(row, column, guess, missing[row], contrast, centre, variance)

    def _guess_holes(self, z: Tensor) -> Cells:
        gaussian = Gaussian.from_moments(self.moments.sum(0, keepdim=True))
        which = torch.zeros(z.shape[0], dtype=torch.long, device=z.device)
        return self._guess(z, z.isnan(), gaussian, which)[1]

    def _fill(self, z: Tensor) -> Tensor:
        cells = self._guess_holes(z)
        values = self.attention(cells, self._donors())
        return torch.zeros_like(z).index_put((cells.row, cells.column), values)

    def _draw(self, z: Tensor, generator: torch.Generator | None) -> Tensor:
        filled = []
        for rows in z.split(max(1, 2**22 // len(self.bank))):
            cells = self._guess_holes(rows)
            noise = torch.empty(len(rows), len(self.bank)).exponential_(generator=generator)
            values = self.attention.draw(cells, self._donors(), -noise.log().to(z))
            filled.append(torch.zeros_like(rows).index_put((cells.row, cells.column), values))
        return torch.cat(filled)

    @torch.no_grad()
    def _update(self, x: Tensor) -> None:
        """Make one step of online EM, and put the batch first in the bank."""
        if self.codec.categorical:
            raise RuntimeError("A layer with categorical columns must be fitted: call fit(x).")
        rows = self._rows(x)
        # Buffers are replaced, not changed, since the backward pass still needs the old ones.
        with torch.autocast(x.device.type, enabled=False):
            self.codec.update(rows, memory=1 - self.momentum)
            z, ids = self._encode(rows), ids_from_values(rows)
            gaussian = Gaussian.from_moments(self.moments.sum(0))
            moments = gaussian.expected_moments(z, ids % _N_FOLDS, _N_FOLDS)
            self.moments = (1 - self.momentum) * self.moments + moments
            size = len(self.bank)
            self.bank = torch.cat([gaussian.complete(z[:size]), self.bank])[:size].clone()
        self.lacking = torch.cat([z[:size].isnan(), self.lacking])[:size].clone()
        self.bank_ids = torch.cat([ids[:size], self.bank_ids])[:size].clone()
        self.n_rows_seen += len(rows)


def _ridged(covariance: Tensor, ridge: Tensor | float = 0.0) -> Tensor:
    # The floor keeps float32 factorizations sound when columns are collinear.
    return covariance + (ridge + 1e-3) * torch.eye(covariance.shape[-1]).to(covariance)


def _unit_diagonal(matrix: Tensor) -> Tensor:
    scale = matrix.diagonal().clamp(min=1e-6).rsqrt()
    return scale[:, None] * matrix * scale
