"""Refining a Gaussian guess by attention over stored rows."""

from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchhdr.core.draws import normal
from torchhdr.core.fitted import FittedModule

_HEAD_TOTALS = (4.0, 40.0)  # what the weights of the broad and the sharp head start by summing to
_FREQUENCIES = (5.0, 16.0)  # of each head's reward for nearly equal values, per deviation
_BROAD_DONORS = 512  # the broad head averages many rows, so a sample serves
_EXCLUDED = 1e6  # the cost of a donor that lacks the very column wanted
_LOGITS_PER_CHUNK = 2**19
_N_SIGNALS, _GATE_WIDTH = 8, 16


class Cells(NamedTuple):
    """Cells to fill, with what the Gaussian says of each."""

    row: Tensor  # (n_cells,)
    column: Tensor  # (n_cells,)
    guess: Tensor  # (n_cells, width), the cell's row, completed
    missing: Tensor  # (n_cells, width)
    contrast: Tensor  # (n_cells, width); against a centred row, it gives that row's residual
    centre: Tensor  # (n_cells, width), the Gaussian's mean
    variance: Tensor  # (n_cells,)


class Bank(NamedTuple):
    """The donors."""

    rows: Tensor  # (n_donors, width), completed
    relevance: Tensor  # (width, width), how much each coordinate says of each column
    keys: list[Tensor]  # for each head, (its n_donors, 5 * width)
    values: Tensor  # (n_donors, 2 * width), the rows and their squares

    @classmethod
    def prepare(
        cls, rows: Tensor, lacking: Tensor, covariance: Tensor, precision: Tensor, source: Tensor
    ) -> Self:
        """Compute what all queries share; ``source`` is the column behind each coordinate."""
        relevance = _unit_diagonal(covariance).square() + _unit_diagonal(precision).abs() + 0.02
        relevance = functional.normalize(relevance * (source[:, None] != source), p=1)
        keys = []
        for frequency, n_donors in zip(_FREQUENCIES, (_BROAD_DONORS, len(rows)), strict=True):
            z, lacks = _squash(rows[:n_donors]), lacking[:n_donors].to(rows.dtype)
            waves = [wave(frequency * z) * (1 - lacks) for wave in (torch.cos, torch.sin)]
            keys.append(torch.cat([z, z.square(), lacks, *waves], 1))
        return cls(rows, relevance, keys, torch.cat([rows, rows.square()], 1))


def _unit_diagonal(matrix: Tensor) -> Tensor:
    scale = matrix.diagonal().clamp(min=1e-6).rsqrt()
    return scale[:, None] * matrix * scale


def _squash(z: Tensor) -> Tensor:
    """Shorten the tails, so that one outlying coordinate does not decide a distance."""
    return z * (1 + z.square() / 9).rsqrt().sqrt()


class DonorAttention(FittedModule):
    """A broad and a sharp head over the bank rows that observed a cell's column.

    A logit is minus a weighted squared distance from the guessed row. Guessed coordinates
    count less, and a donor pays for each that it lacks. A cosine of each difference adds a
    reward for ties, which a quadratic cannot single out. A head offers its donors' average
    value and their average Gaussian residual; a gate mixes those into the guess.
    """

    def __init__(self, width: int, generator: torch.Generator) -> None:
        super().__init__()
        n_heads = len(_HEAD_TOTALS)
        # A weight's logarithm is a sum, so that what columns share is learned quickly.
        self.head_weight = nn.Parameter(torch.tensor(_HEAD_TOTALS).log().view(n_heads, 1, 1))
        self.column_weight = nn.Parameter(torch.zeros(n_heads, width, 1))
        self.coordinate_weight = nn.Parameter(torch.zeros(n_heads, 1, width))
        self.pair_weight = nn.Parameter(torch.zeros(n_heads, width, width))
        self.guess_trust = nn.Parameter(-torch.ones(n_heads, 1, 1))
        self.lack_cost = nn.Parameter(-torch.ones(n_heads, 1, 1))
        self.tie_reward = nn.Parameter(torch.full((n_heads, 1, 1), -3.0))
        self.coordinate_tie_reward = nn.Parameter(torch.zeros(n_heads, 1, width))
        self.mix = nn.Parameter(torch.tensor([0.05, 0.25, 0.2, 0.2]))
        self.column_mix = nn.Parameter(torch.zeros(width, 2 * n_heads))
        first = normal((_GATE_WIDTH, _N_SIGNALS), generator)
        first = first.to(self.mix.device) / _N_SIGNALS**0.5
        self.gate_in, self.gate_bias = nn.Parameter(first), nn.Parameter(torch.zeros(_GATE_WIDTH))
        self.gate_out = nn.Parameter(torch.zeros(2 * n_heads, _GATE_WIDTH))

    def particular_parameters(self) -> list[nn.Parameter]:
        """Give the parameters that could overfit a small table, and should decay to 0."""
        weights = [self.pair_weight, self.column_weight, self.coordinate_weight]
        return [*weights, self.coordinate_tie_reward, self.column_mix, self.gate_out]

    def _queries(self, cells: Cells, bank: Bank) -> tuple[Tensor, Tensor]:
        """Expand the logits into products with the keys; also give a perfect donor's logit."""
        logarithm = self.head_weight + self.column_weight + self.coordinate_weight
        base = bank.relevance * (logarithm + self.pair_weight).clamp(max=9).exp()
        base = base.index_select(1, cells.column)
        weight = base * torch.where(cells.missing, self.guess_trust.exp(), 1.0)
        reward = base * (self.tie_reward + self.coordinate_tie_reward).exp() * ~cells.missing
        wanted = functional.one_hot(cells.column, bank.rows.shape[1]) * _EXCLUDED
        if_lacking = reward / 2 - base * self.lack_cost.exp() - wanted
        guess = _squash(cells.guess)
        phase = torch.stack([frequency * guess for frequency in _FREQUENCIES])
        parts = [
            2 * weight * guess,
            -weight,
            if_lacking,
            reward * phase.cos(),
            reward * phase.sin(),
        ]
        return torch.cat(parts, 2), (weight * guess.square() + reward).sum(2)

    def forward(self, cells: Cells, bank: Bank, barred: Tensor | None = None) -> Tensor:
        """Give each cell's value; ``barred``, ``(n_rows, n_donors)``, marks donors to skip."""
        queries, perfect = self._queries(cells, bank)
        barred = None if barred is None else barred.index_select(0, cells.row)
        heads = [
            _attend(*head, bank.values, barred) for head in zip(queries, bank.keys, strict=True)
        ]
        averages, nearest = (torch.stack(part) for part in zip(*heads, strict=True))
        means, squares = averages.chunk(2, 2)
        own = cells.column[None, :, None].expand(len(heads), -1, 1)
        guess, value = cells.guess.gather(1, own[0])[:, 0], means.gather(2, own)[..., 0]
        offers = torch.cat([value - guess, (cells.contrast * (means - cells.centre)).sum(2)])

        spread = (squares.gather(2, own)[..., 0] - value.square()).clamp(min=0)
        distance = (perfect - nearest).clamp(0, 100)
        sizes = torch.cat([spread, distance, offers[:2].square(), cells.variance[None]])
        signals = torch.cat([(sizes + 0.01).log().add(1) / 2, guess.tanh()[None]]).T
        gate = functional.silu(functional.linear(signals, self.gate_in, self.gate_bias))
        # torch 2.11 cannot export a parameter over an integer to ONNX.
        mix = functional.linear(gate, self.gate_out / float(_GATE_WIDTH), self.mix)
        mix = mix + self.column_mix.index_select(0, cells.column) / 4
        return guess + (mix * offers.T).sum(1)

    def draw(self, cells: Cells, bank: Bank, generator: torch.Generator | None) -> Tensor:
        """Give each cell the value of one donor of the sharp head."""
        queries, keys = self._queries(cells, bank)[0][-1], bank.keys[-1]
        # The cells of a row share their Gumbel noise, and so tend to share a donor.
        rows, row = cells.row.unique(return_inverse=True)
        waits = torch.empty(len(rows), len(keys), device="cpu").exponential_(generator=generator)
        noise = -waits.log().to(keys)
        n_cells = max(1, _LOGITS_PER_CHUNK // len(keys))
        chunks = zip(queries.split(n_cells), row.split(n_cells), strict=True)
        donors = torch.cat([torch.addmm(noise[own], q, keys.T).argmax(1) for q, own in chunks])
        return bank.rows[donors, cells.column]


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, barred: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Give the softmax averages of the values, and the largest logits."""
    n_cells = max(1, _LOGITS_PER_CHUNK * (1 if keys.is_cpu else 64) // len(keys))
    if torch.compiler.is_compiling():
        return _attend_at_once(queries, keys, values, None)
    chunks = queries.split(n_cells)
    skipped = [None] * len(chunks) if barred is None else barred[:, : len(keys)].split(n_cells)
    parts = [_attend_at_once(q, keys, values, s) for q, s in zip(chunks, skipped, strict=True)]
    averages, largest = zip(*parts, strict=True)
    return torch.cat(averages), torch.cat(largest)


def _attend_at_once(
    queries: Tensor, keys: Tensor, values: Tensor, barred: Tensor | None
) -> tuple[Tensor, Tensor]:
    logits = queries @ keys.T
    if barred is not None:
        # Outside autograd: these logits get no weight, and so no gradient anyway.
        logits.detach().masked_fill_(barred, -2 * _EXCLUDED)
    # The same number either way, but amax is slow to differentiate and argmax slow to run.
    slim = logits.requires_grad and not torch.compiler.is_compiling()
    largest = (queries * keys[logits.argmax(1)]).sum(1) if slim else logits.amax(1)
    return logits.softmax(1) @ values[: len(keys)], largest
