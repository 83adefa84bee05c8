"""Monomials of columns with holes."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchhdr.online.moments import check_feature_count


class Monomials:
    """The columns, then the products of up to ``degree`` of those in ``factors``.

    A product is missing if any factor is. Factors are centred first, because the powers of a
    column far from zero are nearly collinear.

    Args:
        centre: ``(n_columns,)``, subtracted from the columns if the degree is above 1.
        factors: The positions of the columns to multiply.
        degree: The most factors in a product.
    """

    def __init__(self, centre: Tensor, factors: Sequence[int], degree: int) -> None:
        n_products = math.comb(len(factors) + degree, degree) - len(factors) - 1
        check_feature_count(len(centre) + n_products)
        self.centre, self.degree = centre, degree
        self.terms: list[tuple[int, ...]] = [(column,) for column in range(len(centre))]
        for power in range(2, degree + 1 if factors else 0):
            self.terms += itertools.combinations_with_replacement(factors, power)

    def expand(self, x: Tensor) -> Tensor:
        """Turn ``(n_rows, n_columns)`` into ``(n_rows, n_terms)``."""
        if self.degree == 1:
            return x
        centred = x - self.centre
        groups = (
            torch.tensor(list(terms), device=x.device)
            for _, terms in itertools.groupby(self.terms, len)
        )
        return torch.cat([centred[:, terms].prod(2) for terms in groups], 1)

    def names(self, columns: Sequence[str]) -> list[str]:
        """Name the terms as scikit-learn does: ``a``, ``a^2``, ``a b``."""
        return [
            " ".join(columns[i] + f"^{power}" * (power > 1) for i, power in Counter(term).items())
            for term in self.terms
        ]

    def uncentre(self, coefficients: Tensor) -> Tensor:
        """Turn ``(*, 1 + n_terms)``, the intercept first, into the coefficients of raw products."""
        if self.degree == 1:
            return coefficients
        place = {term: i for i, term in enumerate([(), *self.terms])}
        matrix = np.zeros((len(place), len(place)))
        matrix[0, 0] = 1.0
        for term in self.terms:
            # Multiply a shorter term, which is expanded already, by (x - centre).
            shorter, last = matrix[:, place[term[:-1]]], term[-1]
            matrix[:, place[term]] = -float(self.centre[last]) * shorter
            for row in shorter.nonzero()[0]:
                raw = self.terms[row - 1] if row else ()
                matrix[place[tuple(sorted((*raw, last)))], place[term]] += shorter[row]
        return coefficients @ torch.from_numpy(matrix).T
