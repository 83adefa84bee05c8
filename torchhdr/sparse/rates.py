"""How many Gaussian measurements recovery needs.

It switches on near the statistical dimension of the descent cone (Amelunxen, Lotz, McCoy and
Tropp, 2014). The cones of dictionaries are those of März, Boyer, Kahn and Weiss (2020).
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy import optimize, special
from torch import Tensor

from torchhdr.core.checks import check_counts
from torchhdr.sparse.checks import check_numbers

_TIGHT = 1e-7  # the linear programs' own tolerance


class Estimate(NamedTuple):
    """A Monte Carlo mean."""

    mean: float
    standard_error: float


class CircumangleBound(NamedTuple):
    """An upper bound on the statistical dimension, and what it follows from."""

    bound: float
    angle: float  # in radians, of the narrowest circular cone around the pointed part
    n_nonzero: int  # of the least-l1 coefficients with the widest support


def statistical_dimension(n_nonzero: float, n_features: int, *, is_complex: bool = False) -> float:
    """Give the number of measurements at which basis pursuit recovers half of such signals.

    This closed form is slightly above the true dimension.

    Args:
        n_nonzero: The signal's non-zero entries.
        n_features: Its length.
        is_complex: Whether both the signal and the measurements are complex.

    Example:
        >>> round(statistical_dimension(20, 512))
        87
    """
    if not 0 <= n_nonzero <= n_features < math.inf:
        raise ValueError(f"n_nonzero must be from 0 to n_features, {n_features}; got {n_nonzero}.")

    def distance(scale: float) -> float:
        """The mean squared distance from Gaussian noise to the scaled subdifferential."""
        tail, bell = special.ndtr(-scale), math.exp(-(scale**2) / 2)
        if is_complex:
            on, off = 1 + scale**2 / 2, bell - math.sqrt(2 * math.pi) * scale * tail
        else:
            on = 1 + scale**2
            off = 2 * (on * tail - scale * bell / math.sqrt(2 * math.pi))
        return float(n_nonzero * on + (n_features - n_nonzero) * off)

    return float(optimize.minimize_scalar(distance, bounds=(0, 10)).fun) if n_nonzero else 0.0


def synthesis_dimension(
    dictionary: Tensor, signal: Tensor, *, n_draws: int = 200, seed: int = 0
) -> Estimate:
    """Estimate the number of measurements at which l1-synthesis recovers ``signal`` half the time.

    Args:
        dictionary: ``(n_features, n_atoms)``, real.
        signal: ``(n_features,)``, in its range.
        n_draws: Gaussian vectors to project on the cone, each by non-negative least squares.
        seed: Of those.
    """
    check_counts(n_draws=n_draws)
    if n_draws < 2:
        raise ValueError(f"n_draws must be 2 or more; got {n_draws}.")
    lines, rays, _ = _descent_cone(dictionary, signal)
    draws = np.random.default_rng(seed).standard_normal((n_draws, len(rays)))
    squares = np.full(n_draws, float(lines))
    if rays.size:
        squares += [
            g @ g - optimize.nnls(rays, g, maxiter=30 * rays.shape[1])[1] ** 2 for g in draws
        ]
    return Estimate(float(squares.mean()), float(squares.std(ddof=1) / math.sqrt(n_draws)))


def circumangle_bound(dictionary: Tensor, signal: Tensor) -> CircumangleBound:
    """Bound :func:`synthesis_dimension` from above, with no random draws.

    The bound shows how the rate grows, but is too loose to plan with. ``dictionary`` and
    ``signal`` are as in that function.

    Example:
        >>> angle = circumangle_bound(torch.eye(8), torch.eye(8)[0]).angle
        >>> round(math.degrees(angle))
        45
    """
    _, rays, n_nonzero = _descent_cone(dictionary, signal)
    if not rays.size:
        return CircumangleBound(float(n_nonzero), 0.0, n_nonzero)
    # The cosine is the distance from the origin to the convex hull of the unit rays.
    lifted = np.vstack([rays, np.ones(rays.shape[1])])
    weights, _ = optimize.nnls(lifted, np.eye(len(lifted))[-1], maxiter=30 * rays.shape[1])
    angle = math.acos(min(1.0, np.linalg.norm(rays @ weights) / weights.sum()))
    spread = math.sqrt(2 * math.log(max(2, 2 * (dictionary.shape[1] - n_nonzero))))
    width = math.tan(angle) * (spread + 1 / spread) + 1 / math.sqrt(2 * math.pi)
    return CircumangleBound(n_nonzero + width**2, angle, n_nonzero)


def _descent_cone(dictionary: Tensor, signal: Tensor) -> tuple[int, np.ndarray, int]:
    """Split the cone into a subspace and a pointed cone at right angles to it.

    Gives the dimension of the first, unit generators of the second as columns, and the number
    of atoms on the signal's face.
    """
    check_numbers("dictionary", dictionary, ndim=2)
    check_numbers("signal", signal)
    if dictionary.is_complex() or signal.is_complex():
        raise ValueError("The dictionary and the signal must be real: complex cones are curved.")
    if signal.shape != dictionary.shape[:1] or not signal.any() or not dictionary.any():
        raise ValueError(
            f"signal must have shape ({len(dictionary)},), and neither it nor the dictionary may "
            f"be all zeros; got shape {tuple(signal.shape)}."
        )
    precise = dictionary.dtype == signal.dtype == torch.float64
    atoms, x = (t.detach().to("cpu", torch.float64).numpy() for t in (dictionary, signal))
    atoms = np.hstack([atoms, -atoms]) / abs(atoms).max()
    negligible = _TIGHT if precise else 1e-5
    face = _find_face(atoms, x / abs(x).max(), negligible)
    edges = atoms - atoms[:, face].mean(1, keepdims=True)
    left, singular, _ = np.linalg.svd(edges[:, face])
    lines = int((singular > negligible).sum())
    rays = left[:, lines:].T @ edges
    norms = np.linalg.norm(rays, axis=0)
    return lines, rays[:, norms > negligible] / norms[norms > negligible], len(face)


def _find_face(atoms: np.ndarray, x: np.ndarray, negligible: float) -> np.ndarray:
    """Give every atom that some non-negative combination of least sum uses to make ``x``."""
    size, n_atoms = atoms.shape
    least = optimize.linprog(np.ones(n_atoms), A_eq=atoms, b_eq=x)
    if least.status:
        raise ValueError("The signal is not in the range of the dictionary.")
    used = least.x > negligible * least.x.max()
    # Only atoms that the dual solution touches can be used, and any mix of them is least.
    tight = np.flatnonzero(used | (least.eqlin.marginals @ atoms > 1 - _TIGHT))
    # Scale x freely, and lift as many weights to 1 as possible. Each weight comes in two
    # parts: the first counts, up to 1, and the second holds the rest.
    columns = np.hstack([atoms[:, tight], atoms[:, tight], -atoms[:, used].sum(1, keepdims=True)])
    counts = np.arange(columns.shape[1]) < len(tight)
    bounds = [(0, 1 if counted else None) for counted in counts]
    widest = optimize.linprog(-1.0 * counts, A_eq=columns, b_eq=np.zeros(size), bounds=bounds)
    if widest.status:
        raise RuntimeError(f"The signal's face was not found: {widest.message}")
    return tight[widest.x[counts] > 0.5]
