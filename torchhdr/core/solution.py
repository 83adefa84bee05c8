"""What an iterative solver returns."""

from typing import Generic, NamedTuple

from torch import Tensor
from typing_extensions import TypeVar

Answer = TypeVar("Answer", default=Tensor)


class Solution(NamedTuple, Generic[Answer]):
    """The answers to a batch of problems, and how far each may be from the true one."""

    solution: Answer  # (*batch, ...)
    converged: Tensor  # (*batch,), whether the gap met the tolerance
    gap: Tensor  # (*batch,), in the measure that the solver names
    n_iterations: int
