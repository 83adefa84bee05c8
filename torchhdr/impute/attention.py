"""Refining a Gaussian guess by attention over stored rows."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchhdr.core.fitted import FittedModule

_HEAD_TOTALS = (2.0, 16.0)  # what the weights of the broad and the sharp head start by summing to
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
    lacking: Tensor  # (n_donors, width)
    relevance: Tensor  # (width, width), how much each coordinate says of each column


def _squash(z: Tensor) -> Tensor:
    """Shorten the tails, so that one outlying coordinate does not decide a distance."""
    return z * (1 + z.square() / 9).pow(-0.25)


class DonorAttention(FittedModule):
    """A broad and a sharp head over the bank rows that observed a cell's column.

    A logit is minus a weighted squared distance from the guessed row. Guessed coordinates
    count less, and a donor pays for each that it lacks. A head offers its donors' average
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
        self.mix = nn.Parameter(torch.tensor([0.05, 0.25, 0.2, 0.2]))
        self.column_mix = nn.Parameter(torch.zeros(width, 2 * n_heads))
        first = torch.randn(_GATE_WIDTH, _N_SIGNALS, generator=generator) / _N_SIGNALS**0.5
        self.gate_in, self.gate_bias = nn.Parameter(first), nn.Parameter(torch.zeros(_GATE_WIDTH))
        self.gate_out = nn.Parameter(torch.zeros(2 * n_heads, _GATE_WIDTH))

    def _queries_and_keys(self, cells: Cells, bank: Bank) -> tuple[Tensor, Tensor, Tensor]:
        """Expand the distances into products; also give the part that all donors share."""
        logarithm = (
            self.head_weight + self.column_weight + self.coordinate_weight + self.pair_weight
        )
        base = (bank.relevance * logarithm.clamp(max=9).exp()).index_select(1, cells.column)
        weight = base * torch.where(cells.missing, self.guess_trust.exp(), 1.0)
        wanted = functional.one_hot(cells.column, bank.rows.shape[1]) * _EXCLUDED
        guess, donors = _squash(cells.guess), _squash(bank.rows)
        queries = torch.cat([2 * weight * guess, -weight, -base * self.lack_cost.exp() - wanted], 2)
        keys = torch.cat([donors, donors.square(), bank.lacking.to(donors.dtype)], 1)
        return queries, keys, (weight * guess.square()).sum(2)

    def forward(self, cells: Cells, bank: Bank, barred: Tensor | None = None) -> Tensor:
        """Give each cell's value; ``barred``, ``(n_rows, n_donors)``, is added to the logits."""
        queries, keys, shared = self._queries_and_keys(cells, bank)
        values = torch.cat([bank.rows, bank.rows.square()], 1)
        barred = None if barred is None else barred.index_select(0, cells.row)
        heads = [
            _attend(own, keys[:n], values[:n], None if barred is None else barred[:, :n])
            for own, n in zip(queries, (_BROAD_DONORS, len(keys)), strict=True)
        ]
        averages, nearest = (torch.stack(part) for part in zip(*heads, strict=True))
        means, squares = averages.chunk(2, 2)
        own = cells.column[None, :, None].expand(len(heads), -1, 1)
        guess, value = cells.guess.gather(1, own[0])[:, 0], means.gather(2, own)[..., 0]
        offers = torch.cat([value - guess, (cells.contrast * (means - cells.centre)).sum(2)])

        spread = (squares.gather(2, own)[..., 0] - value.square()).clamp(min=0)
        distance = (shared - nearest).clamp(0, 100)
        sizes = torch.cat([spread, distance, offers[:2].square(), cells.variance[None]])
        signals = torch.cat([(sizes + 0.01).log().add(1) / 2, guess.tanh()[None]]).T
        gate = functional.silu(functional.linear(signals, self.gate_in, self.gate_bias))
        mix = functional.linear(gate, self.gate_out / _GATE_WIDTH, self.mix)
        mix = mix + self.column_mix.index_select(0, cells.column) / 4
        return guess + (mix * offers.T).sum(1)

    def draw(self, cells: Cells, bank: Bank, noise: Tensor) -> Tensor:
        """Give each cell the value of one donor of the sharp head, by its row's Gumbel noise."""
        queries, keys, _ = self._queries_and_keys(cells, bank)
        n_cells = max(1, _LOGITS_PER_CHUNK // len(keys))
        chunks = zip(queries[-1].split(n_cells), cells.row.split(n_cells), strict=True)
        donors = torch.cat(
            [torch.addmm(noise[rows], own, keys.T).argmax(1) for own, rows in chunks]
        )
        return bank.rows[donors, cells.column]


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, barred: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Give the softmax averages of the values, and the largest logits."""
    if barred is not None or torch.compiler.is_compiling():
        blocks: Iterable[Tensor] = [
            queries @ keys.T if barred is None else barred.addmm(queries, keys.T)
        ]
    else:
        n_cells = max(1, _LOGITS_PER_CHUNK * (1 if keys.is_cpu else 64) // len(keys))
        blocks = (chunk @ keys.T for chunk in queries.split(n_cells))
    parts = [(logits.softmax(1) @ values, logits.detach().amax(1)) for logits in blocks]
    averages, largest = zip(*parts, strict=True)
    return torch.cat(averages), torch.cat(largest)
