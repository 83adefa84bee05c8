"""What an iterative solver returns."""

from typing import NamedTuple

from torch import Tensor


class Solution[Answer = Tensor](NamedTuple):
    """The answers to a batch of problems, and how far each may be from the true one."""

    solution: Answer  # (*batch, ...)
    converged: Tensor  # (*batch,), whether the gap met the tolerance
    gap: Tensor  # (*batch,), in the measure that the solver names
    n_iterations: int
