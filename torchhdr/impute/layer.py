"""Sinkhorn imputation as a learnable layer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchhdr.core.checks import check_counts, check_not_negative, check_positive, check_shares
from torchhdr.core.chunks import map_rows
from torchhdr.core.draws import permutation, seeded
from torchhdr.core.fitted import adopt_weights
from torchhdr.core.folds import ids_from_values
from torchhdr.core.gaussian import Gaussian, condition, fit_gaussian, multiply, rows_per_chunk
from torchhdr.core.matrices import invert, ridged
from torchhdr.impute.attention import Bank, Cells, DonorAttention
from torchhdr.impute.base import HUBER_BEND, ImputationLayer, batch_divergence, sample_for_fitting

LEARNING_RATE = 0.08
_N_STEPS, _N_REFRESHES = 200, 3
_BATCH_SIZE, _CELLS_PER_BATCH, _TRANSPORTED_ROWS = 256, 3072, 128
_BANK_CELLS, _BANK_SIZES = 2**17, (512, 8192)
_ROWS_PER_UNIT_DECAY = 300  # weight decay acts as a prior, and so fades as 1 / n_rows
_FEW_ROWS_PER_COLUMN = 50
_N_FOLDS = 5
_LOG_RIDGE = -4.0
_LEAST_RIDGE = 1e-3  # keeps float32 factorizations sound when columns are collinear
_ROWS_PER_CHUNK = 1024
_SAME_ROW = 1e-3  # the mean squared distance within which a drifted row is taken for itself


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
            If None, 8,192 up to 16 columns, and fewer beyond, down to 512.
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
    moments: Tensor  # (n_folds + 1, width + 1, width + 1): without each fold, then of all rows

    def __init__(
        self,
        n_features: int,
        *,
        bank_size: int | None = None,
        sinkhorn_weight: float = 0.3,
        momentum: float = 0.05,
        **options: Any,
    ) -> None:
        super().__init__(n_features, **options)
        check_counts(bank_size=bank_size)
        check_not_negative(sinkhorn_weight=sinkhorn_weight)
        check_positive(momentum=momentum)
        check_shares(momentum=momentum, ends=True)
        self.bank_size, self.sinkhorn_weight, self.momentum = bank_size, sinkhorn_weight, momentum
        self.n_rows_seen, size = 0, self._capacity(n_features)
        self.register_buffer("bank", torch.zeros(size, n_features))
        self.register_buffer("lacking", torch.ones(size, n_features, dtype=torch.bool))
        self.register_buffer("bank_ids", torch.full((size,), -1))
        self.register_buffer("moments", torch.zeros(_N_FOLDS + 1, n_features + 1, n_features + 1))
        self.ridge = nn.Parameter(torch.full((n_features,), _LOG_RIDGE))  # its logarithm
        self.attention = DonorAttention(n_features, seeded(0))

    def _capacity(self, width: int) -> int:
        return self.bank_size or min(max(_BANK_SIZES[0], _BANK_CELLS // width), _BANK_SIZES[1])

    def parameter_groups(self, learning_rate: float = LEARNING_RATE) -> list[dict[str, Any]]:
        """Give the groups for ``torch.optim.AdamW``: what is particular to a column decays."""
        particular = self.attention.particular_parameters()
        shared = [p for p in self.parameters() if not any(p is other for other in particular)]
        decay = _ROWS_PER_UNIT_DECAY / max(30, self.n_rows_seen or 1000)
        return [
            {"params": shared, "lr": learning_rate, "weight_decay": 0.0},
            {"params": particular, "lr": 0.4 * learning_rate, "weight_decay": decay},
        ]

    def _fit(self, x: Tensor, n_steps: int | None, generator: torch.Generator) -> None:
        width = self.codec.width
        x = sample_for_fitting(x, self._capacity(width), generator)
        z, ids = self._encode(x), ids_from_values(x)
        gaussian, donors = fit_gaussian(z), slice(self._capacity(width))
        self.moments = _moments_by_fold(gaussian, z, ids)
        if len(z) < _FEW_ROWS_PER_COLUMN * width:
            # EM then overfits, and a fold leaks into the completions of the others.
            for fold in range(_N_FOLDS):
                others = ids % _N_FOLDS != fold
                self.moments[fold] = _moments_by_fold(
                    fit_gaussian(z[others]), z[others], ids[others]
                )[-1]
        self.bank, self.lacking = gaussian.complete(z[donors]), z[donors].isnan()
        self.bank_ids, self.n_rows_seen, self.fitted = ids[donors].clone(), len(x), True
        adopt_weights(self.attention, DonorAttention(width, generator).state_dict())
        adopt_weights(self, {"ridge": torch.full((width,), _LOG_RIDGE)})

        n_steps = _N_STEPS if n_steps is None else n_steps
        n_rows = min(_BATCH_SIZE, max(16, _CELLS_PER_BATCH // width))
        optimizer = torch.optim.AdamW(self.parameter_groups(), fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, max(1, n_steps))
        for stage in range(_N_REFRESHES if n_steps else 0):
            bank = self._donors()
            for _ in range(stage, n_steps, _N_REFRESHES):
                rows = permutation(len(z), generator)[:n_rows].to(z.device)
                optimizer.zero_grad()
                with torch.enable_grad():
                    self._loss(z[rows], ids[rows], bank, generator).backward()
                optimizer.step()
                schedule.step()
            self.refresh_bank()
        self.zero_grad()

    @torch.no_grad()
    def refresh_bank(self) -> None:
        """Refill the holes of the bank's own rows, as the layer would fill them now."""
        with torch.autocast(self.bank.device.type, enabled=False):
            filled = self._fill(self.bank.masked_fill(self.lacking, torch.nan))
        self.bank = torch.where(self.lacking, filled, self.bank)

    def forward(self, x: Tensor) -> Tensor:
        if not self._is_tracking(x):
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
        draw = partial(self.attention.draw, generator=generator)
        return self._apply_to_holes(x, partial(self._fill_cells, value_of=draw))

    def loss(self, x: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
        """Hide 15% of the observed cells, refill them, and score the result.

        No gradient reaches ``x``: earlier layers would learn to be easy to impute.
        """
        rows = self._rows(x).detach()
        with torch.autocast(rows.device.type, enabled=False):
            return self._loss(self._encode(rows), ids_from_values(rows), self._donors(), generator)

    def _loss(
        self, z: Tensor, ids: Tensor, bank: Bank, generator: torch.Generator | None
    ) -> Tensor:
        hidden = self._hide(z, generator)
        # A row must not be its own donor, nor have shaped the Gaussian that fills it.
        others = self._gaussians(self.moments[:-1])
        guess, cells = self._guess(z.masked_fill(hidden, torch.nan), hidden, others, ids % _N_FOLDS)
        values = self.attention(cells, bank, self._own_copies(z, ids, bank))
        n_hidden = max(1, len(values))
        loss = functional.huber_loss(values, z[hidden], "sum", HUBER_BEND) / n_hidden
        if not self.sinkhorn_weight or not len(values):
            return loss
        batch = guess.detach().index_put((cells.row, cells.column), values)[:_TRANSPORTED_ROWS]
        drawn = permutation(len(bank.rows), generator)[:_TRANSPORTED_ROWS]
        divergence = batch_divergence(batch, bank.rows[drawn.to(z.device)])
        return loss + self.sinkhorn_weight * divergence * len(z) / n_hidden

    def _own_copies(self, z: Tensor, ids: Tensor, bank: Bank) -> Tensor:
        same = ids[:, None] == self.bank_ids[: len(bank.rows)]
        if self.fitted:
            return same
        seen, z = (~z.isnan()).to(z.dtype), z.nan_to_num(0.0)
        distance = z.square().sum(1, True) + torch.cat([-2 * z, seen], 1) @ bank.values.T
        return same | (distance < _SAME_ROW * seen.sum(1, True))

    def _donors(self) -> Bank:
        covariance = Gaussian.from_moments(self.moments[-1]).covariance
        used, precision = slice(max(1, self.n_rows_seen)), invert(ridged(covariance, _LEAST_RIDGE))
        rows, lacking = self.bank[used], self.lacking[used]
        return Bank.prepare(rows, lacking, covariance, precision, self.codec.source)

    def _gaussians(self, moments: Tensor) -> tuple[Tensor, Tensor]:
        """Give means and precisions, under the learned ridge."""
        mean, covariance = Gaussian.from_moments(moments)
        return mean, invert(ridged(covariance, self.ridge.exp() + _LEAST_RIDGE))

    def _guess(
        self, z: Tensor, wanted: Tensor, gaussians: tuple[Tensor, Tensor], which: Tensor
    ) -> tuple[Tensor, Cells]:
        mean, precision = gaussians
        law, missing = condition(z, mean, precision, which), z.isnan()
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
        centre = mean[which[row]]
        return law.mean, Cells(row, column, guess, missing[row], contrast, centre, variance)

    def _fill_cells(self, z: Tensor, value_of: Callable[[Cells, Bank], Tensor]) -> Tensor:
        gaussian, bank = self._gaussians(self.moments[-1:]), self._donors()

        def fill(rows: Tensor) -> Tensor:
            which = rows.new_zeros(rows.shape[0], dtype=torch.long)
            cells = self._guess(rows, rows.isnan(), gaussian, which)[1]
            values = value_of(cells, bank)
            return torch.zeros_like(rows).index_put((cells.row, cells.column), values)

        return map_rows(fill, z, min(_ROWS_PER_CHUNK, rows_per_chunk(z.shape[1])))

    def _fill(self, z: Tensor) -> Tensor:
        return self._fill_cells(z, self.attention)

    @torch.no_grad()
    def _update(self, x: Tensor) -> None:
        """Make one step of online EM, and put the batch first in the bank."""
        rows = self._rows(x)
        # Buffers are replaced, not changed, since the backward pass still needs the old ones.
        with torch.autocast(rows.device.type, enabled=False):
            self.codec.update(rows, memory=1 - self.momentum)
            z, ids = self._encode(rows), ids_from_values(rows)
            gaussian = Gaussian.from_moments(self.moments[-1])
            self.moments = (1 - self.momentum) * self.moments + _moments_by_fold(gaussian, z, ids)
            size = len(self.bank)
            self.bank = torch.cat([gaussian.complete(z[:size]), self.bank])[:size].clone()
        self.lacking = torch.cat([z[:size].isnan(), self.lacking])[:size].clone()
        self.bank_ids = torch.cat([ids[:size], self.bank_ids])[:size].clone()
        self.n_rows_seen += len(rows)


def _moments_by_fold(gaussian: Gaussian, z: Tensor, ids: Tensor) -> Tensor:
    """Give the expected moments without each fold, then of all rows."""
    within = gaussian.expected_moments(z, ids % _N_FOLDS, _N_FOLDS + 1)  # the last fold is empty
    return within.sum(0) - within
