"""What the low-rank and PPCA layers share: filling rows from a factor model."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchhdr.core.checks import as_floats
from torchhdr.core.chunks import split_rows
from torchhdr.core.draws import integers, seeded
from torchhdr.core.fitted import adopt_weights
from torchhdr.core.gaussian import complete
from torchhdr.core.matrices import invert
from torchhdr.impute.base import HUBER_BEND, ImputationLayer
from torchhdr.impute.factors import Factors, Posterior
from torchhdr.impute.pivots import MIN_ROWS

LEARNING_RATE = 0.01
_BATCH_SIZE = 256
_ROWS_PER_REFIT = 2048
_VALUES_FOR_TRACKING = 50  # of each self-masking column, before an unfitted layer corrects it


class FactorLayer(ImputationLayer):
    """Fill each hole with its mean under a factor model, given the row's values and holes.

    The model is estimated, and kept in buffers. The parameters adjust it, by a shift, a gain on
    the loadings and a gain on the noise for each column, so their shapes do not depend on the
    rank. To train them with a network, add :meth:`loss` to its loss. The ``n_steps`` of
    :meth:`fit`, 0 by default, trains them on that loss alone.

    Without :meth:`fit`, the layer estimates its model afresh from the training batches: after
    each doubling of the rows seen, then every 2,048 rows. Its state holds no rows.

    Args:
        n_features: The number of columns.
        mnar_columns: Columns of numbers whose values go missing because of what they are.
            They may be filled beyond their observed range, whatever ``clamp`` says.
        feature_names: What messages call the columns.
        n_extra: The coordinates that a subclass's model has beyond the codec's.
        **options: As in :class:`ImputationLayer`.
    """

    _settings: tuple[str, ...] = (*ImputationLayer._settings, "mnar_columns", "n_rows_seen")
    mean: Tensor  # the fields of Factors, in standardized coordinates
    loadings: Tensor
    noise_variance: Tensor

    def __init__(
        self,
        n_features: int,
        *,
        mnar_columns: Sequence[int] = (),
        feature_names: Sequence[str] | None = None,
        n_extra: int = 0,
        **options: Any,
    ) -> None:
        super().__init__(n_features, **options)
        listed = mnar_columns.tolist() if hasattr(mnar_columns, "tolist") else list(mnar_columns)
        if any(isinstance(c, bool) or c not in range(n_features) for c in listed):
            raise ValueError(
                f"mnar_columns must hold positions from 0 to {n_features - 1}; got {listed}."
            )
        if feature_names is not None and len(feature_names) != n_features:
            raise ValueError(f"feature_names must hold {n_features} names.")
        self.mnar_columns, self.feature_names = sorted(set(map(int, listed))), feature_names
        self.n_rows_seen, size = 0, n_features + n_extra
        self._gathered: list[Tensor] = []
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("loadings", torch.zeros(size, 1))
        self.register_buffer("noise_variance", torch.ones(size))
        self.adjustments = nn.Parameter(torch.zeros(3, size))

    def _fit_model(
        self, x: Tensor, columns: list[int], generator: torch.Generator
    ) -> dict[str, Any]:
        """Fit a model in which ``columns`` mask themselves, and give the attributes to set."""
        raise NotImplementedError

    def _infer(self, z: Tensor, factors: Factors, hidden: Tensor | None) -> Posterior:
        """Condition standardized float64 rows, whose ``hidden`` holes were made on purpose."""
        raise NotImplementedError

    def _names(self, columns: Sequence[int]) -> list[str | int]:
        return [c if self.feature_names is None else self.feature_names[c] for c in columns]

    def _coordinates(self, columns: Sequence[int]) -> Tensor:
        return self.codec.choices[list(columns), 0]

    def _adjusted(self) -> Factors:
        shift, gain, noise_gain = self.adjustments.double()
        loadings = self.loadings.double() * gain.exp()[:, None]
        return Factors(self.mean + shift, loadings, self.noise_variance * noise_gain.exp())

    def estimates(self) -> Factors:
        """Give the means, loadings and noise that were estimated, in the columns' own units.

        They are in float64, with a row for each column of numbers and each level of a category.
        """
        mean, loadings, noise = (part[: self.codec.width].double() for part in self._estimates())
        # The floor under the noise must not give a constant column a variance.
        scale = self.codec.scale.double() * (self.codec.low < self.codec.high)
        return Factors(self.codec.mean + scale * mean, scale[:, None] * loadings, scale**2 * noise)

    def _estimates(self) -> Factors:
        return Factors(self.mean, self.loadings, self.noise_variance)

    def parameter_groups(self, learning_rate: float = LEARNING_RATE) -> list[dict[str, Any]]:
        """Give the group for ``torch.optim.AdamW``, whose decay pulls toward the estimate."""
        return [{"params": [self.adjustments], "lr": learning_rate, "weight_decay": 1.0}]

    def _fit(self, x: Tensor, n_steps: int | None, generator: torch.Generator) -> None:
        self._check_mnar_columns(x)
        self._adopt(self._fit_model(x, self.mnar_columns, generator))
        adopt_weights(self, {"adjustments": torch.zeros(3, len(self.mean))})
        self.n_rows_seen, self._gathered = len(x), []
        if n_steps:
            self._train(x, n_steps, generator)

    def _check_mnar_columns(self, x: Tensor) -> None:
        if labels := [c for c in self.mnar_columns if c in self.codec.categorical]:
            raise ValueError(f"mnar_columns must hold numbers; {self._names(labels)} hold labels.")
        if scarce := self._scarce_columns(x, MIN_ROWS):
            raise ValueError(
                f"Each of mnar_columns needs {MIN_ROWS} observed values, not all equal; "
                f"{self._names(scarce)} lack them. Add rows, or take those out of mnar_columns."
            )

    def _scarce_columns(self, x: Tensor, needed: int) -> list[int]:
        constant = (self.codec.low >= self.codec.high)[self._coordinates(self.mnar_columns)]
        scarce = constant | (x[:, self.mnar_columns].isfinite().sum(0) < needed)
        return [c for c, flag in zip(self.mnar_columns, scarce.tolist(), strict=True) if flag]

    def _adopt(self, model: dict[str, Any]) -> None:
        # Buffers are replaced, not changed, since a backward pass may still need the old ones.
        for name, value in model.items():
            is_tensor = isinstance(value, Tensor)
            setattr(self, name, value.to(self.adjustments).contiguous() if is_tensor else value)
        self.codec.unclamp(self.mnar_columns)

    @torch.enable_grad()
    def _train(self, x: Tensor, n_steps: int, generator: torch.Generator) -> None:
        optimizer = torch.optim.AdamW(self.parameter_groups())
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, n_steps)
        for _ in range(n_steps):
            rows = integers(len(x), (min(len(x), _BATCH_SIZE),), generator)
            self.loss(x[rows.to(x.device)], generator=generator).backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()

    def forward(self, x: Tensor) -> Tensor:
        if self._is_tracking(x):
            self._track(self._rows(x).detach().clone())
        return super().forward(x)

    def _track(self, rows: Tensor) -> None:
        self._gathered.append(rows.to(torch.promote_types(rows.dtype, torch.float32)))
        if sum(map(len, self._gathered)) < min(self.n_rows_seen, _ROWS_PER_REFIT):
            return
        with torch.inference_mode(False), torch.autocast(rows.device.type, enabled=False):
            x, self._gathered = torch.cat(self._gathered), []
            self.codec.fit(x)
            columns = [] if self._scarce_columns(x, _VALUES_FOR_TRACKING) else self.mnar_columns
            model = self._fit_model(x, columns, seeded(0))
            # Processes that train together must hold buffers of one shape, whatever their ranks.
            spare = len(self.mean) - model["loadings"].shape[1]
            for name in filter(lambda name: name.endswith("loadings"), model):
                model[name] = functional.pad(model[name], (0, spare))
            self._adopt(model)
        self.n_rows_seen += len(x)

    def draw(self, x: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
        """Draw the holes from the model, for multiple imputation; ``generator`` is on the CPU."""
        draw = partial(Posterior.draw, generator=generator)
        return self._apply_to_holes(x, partial(self._fill_with, draw))

    def loss(self, x: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
        """Hide 15% of the observed cells, refill them, and score the result.

        The layer is told that those cells had been observed, so that training does not undo
        its correction of the true holes. No gradient reaches ``x``.
        """
        filled, z, hidden = self.refill_hidden(as_floats(x).detach(), generator=generator)
        errors = functional.huber_loss(filled, z.nan_to_num(0.0), "none", HUBER_BEND)
        return (errors * hidden).sum() / hidden.sum().clamp(min=1)

    def _fill(self, z: Tensor) -> Tensor:
        plain = not (self.mnar_columns or len(self.mean) > z.shape[1])
        eager = not torch.compiler.is_compiling()
        # Solve for the holes or for the factors, whichever are fewer.
        if plain and eager and (z.isnan().sum(1) < self.loadings.shape[1]).all():
            factors = self._adjusted()
            return complete(z.double(), factors.mean, invert(factors.covariance)).to(z.dtype)
        return self._fill_with(attrgetter("values"), z)

    def _refill_hidden(self, z: Tensor, hidden: Tensor) -> Tensor:
        return self._fill_with(attrgetter("values"), z, hidden)

    def _fill_with(
        self, value_of: Callable[[Posterior], Tensor], z: Tensor, hidden: Tensor | None = None
    ) -> Tensor:
        factors = self._adjusted()
        # With little noise, a row's system is too ill-conditioned for float32.
        chunks = split_rows(z.double(), factors.rows_per_chunk)
        masks = (
            [None] * len(chunks) if hidden is None else split_rows(hidden, factors.rows_per_chunk)
        )
        filled = [value_of(self._infer(c, factors, m)) for c, m in zip(chunks, masks, strict=True)]
        return torch.cat(filled)[:, : z.shape[1]].to(z.dtype)
