"""What the solvers have in common.

The compiled ones iterate on scalings ``u`` and ``v`` of a kernel that is exponentiated once for
each stage. A stage ends by absorbing them into the potentials, to cool or because they grew large.
"""

from typing import NamedTuple

from torch import Tensor

# The first temperature is the mean reduced cost over this, and each stage divides it by COOLING.
HEAT = 8.0
COOLING = 3.0
# The marginal error at which a warm stage hands over to the next, and its most iterations.
STAGE_TOLERANCE = 0.05
STAGE_ITERATIONS = 20
LARGEST_SCALING = 1e4
# Each update overshoots by a power of 3/4, but by no more than this factor. Within that
# bound the dual objective still rises at every step (Thibault et al., 2021).
LARGEST_OVERSHOOT = 1.4
# Kernel entries below the exponential of this are 0, which keeps denormals out.
SMALLEST_EXPONENT = -45.0
TINY = 1e-25


class SinkhornResult(NamedTuple):
    """A divergence, its gradients, and how far the solver got."""

    divergence: Tensor  # (*,)
    x_gradient: Tensor  # (*, n, d)
    y_gradient: Tensor  # (*, m, d)
    marginal_error: Tensor  # (*,), the mass that the x-y plan misplaces
