"""Basis pursuit, l1-synthesis and l1-analysis."""

import math

import torch
from torch import Tensor

from torchhdr.core.checks import check_counts, check_positive
from torchhdr.core.chunks import split_rows
from torchhdr.core.compiled import can_run_compiled
from torchhdr.core.solution import Solution
from torchhdr.sparse.checks import check_numbers, common_dtype, judge_gaps
from torchhdr.sparse.homotopy import follow_paths
from torchhdr.sparse.implicit import attach_gradient
from torchhdr.sparse.operators import (
    LinearMap,
    as_operator,
    bound_norm,
    length,
    nonzero,
)
from torchhdr.sparse.primal_dual import solve_matrix_free, solve_with_matrix
from torchhdr.sparse.problem import Point, Problem

_SIGNALS_PER_CHUNK = 2**14  # on a CPU, where larger temporaries are fresh pages each time
_REMEDY = "Raise max_iterations; or if an operator is a pair of functions, pass its matrix."


def basis_pursuit(
    operator: LinearMap,
    y: Tensor,
    *,
    noise_level: float | Tensor = 0.0,
    tolerance: float | None = None,
    max_iterations: int = 20_000,
) -> Solution:
    """Minimize ``|x|_1`` subject to ``|Ax - y|_2 <= noise_level``, for real or complex ``x``.

    The solution has first derivatives in ``y``, ``noise_level`` and the operator, which
    includes any tensors that its functions use.

    Args:
        operator: The matrix ``A``, or a pair of functions ``(forward, adjoint)``. They take a
            batch of any length, and treat its signals alike. ``forward`` gives
            ``(n_signals, n_measurements)``; the signals have the shape that ``adjoint`` gives.
        y: The measurements.
        noise_level: A bound on the Euclidean norm of the noise: one, or one for each signal.
        tolerance: On the gap, which is the largest of the relative duality gap, primal
            infeasibility and dual infeasibility. If None, 1e-6, or 1e-5 in single precision.
        max_iterations: Signals that need more come back with ``converged`` false, and a warning.

    Raises:
        ValueError: If the shapes do not match, the two functions are not adjoint, or no
            signal comes within ``noise_level`` of ``y``.

    Shape:
        operator: ``(n_measurements, n_features)``
        y: ``(*, n_measurements)``
        solution: ``(*, n_features)``

    Example:
        >>> matrix = torch.tensor([[1.0, 0.0, 1.0], [0.0, 1.0, 1.0]])
        >>> basis_pursuit(matrix, torch.tensor([2.0, 2.0])).solution
        tensor([0., 0., 2.])
    """
    return _pursue({"operator": operator}, y, noise_level, tolerance, max_iterations)


def l1_synthesis(
    operator: LinearMap,
    dictionary: LinearMap,
    y: Tensor,
    *,
    noise_level: float | Tensor = 0.0,
    tolerance: float | None = None,
    max_iterations: int = 20_000,
) -> Solution:
    """Give the signal ``Dz``, where ``z`` minimizes ``|z|_1`` subject to ``|ADz - y|_2 <= noise``.

    The signal can be unique where ``z`` is not; for one such ``z``, call
    ``basis_pursuit(A @ D, y)``. Other arguments are as in :func:`basis_pursuit`.

    Args:
        dictionary: ``D``, of shape ``(n_features, n_atoms)``, or a pair of functions.
    """
    maps = {"operator": operator, "dictionary": dictionary}
    return _pursue(maps, y, noise_level, tolerance, max_iterations)


def l1_analysis(
    operator: LinearMap,
    analysis: LinearMap,
    y: Tensor,
    *,
    noise_level: float | Tensor = 0.0,
    tolerance: float | None = None,
    max_iterations: int = 20_000,
) -> Solution:
    """Minimize ``|Wx|_1`` subject to ``|Ax - y|_2 <= noise_level``.

    Other arguments are as in :func:`basis_pursuit`.

    Args:
        analysis: ``W``, of shape ``(n_coefficients, n_features)``, or a pair of functions.

    Example:
        >>> first_and_last, differences = torch.eye(4)[[0, 3]], torch.eye(4).diff(dim=0)
        >>> l1_analysis(first_and_last, differences, torch.ones(2)).solution.round(decimals=2)
        tensor([1., 1., 1., 1.])
    """
    maps = {"operator": operator, "analysis": analysis}
    return _pursue(maps, y, noise_level, tolerance, max_iterations)


def _pursue(
    maps: dict[str, LinearMap],
    y: Tensor,
    noise_level: float | Tensor,
    tolerance: float | None,
    max_iterations: int,
) -> Solution:
    check_numbers("y", y)
    check_positive(tolerance=tolerance)
    check_counts(max_iterations=max_iterations)
    matrices = _check_maps(maps)
    dtype = common_dtype(y, *matrices)
    rounding = torch.finfo(dtype).eps
    tolerance = tolerance or (1e-6 if rounding < 1e-10 else 1e-5)
    # Functions must get the precision that they were written for.
    working = torch.promote_types(dtype, torch.float64) if len(matrices) == len(maps) else dtype
    batch, rows = y.shape[:-1], y.reshape(-1, y.shape[-1]).to(working)
    radius = _radius_by_row(noise_level, batch, rows)

    with torch.autocast(y.device.type, enabled=False):
        example = rows.new_zeros(1, rows.shape[1])
        measure, signal = as_operator("operator", maps["operator"], example, transposed=True)
        matrix = maps["operator"].to(working) if isinstance(maps["operator"], Tensor) else None
        synthesis, analysis, unknown = None, None, signal
        if "dictionary" in maps:
            dictionary = maps["dictionary"]
            synthesis, unknown = as_operator("dictionary", dictionary, signal, transposed=True)
            measure = measure.after(synthesis)
            if matrix is not None:
                with torch.no_grad():
                    matrix = synthesis.adjoint(matrix.conj().resolve_conj()).conj().resolve_conj()
        if "analysis" in maps:
            analysis, _ = as_operator("analysis", maps["analysis"], signal)
            analysis = analysis.divided(bound_norm(analysis, signal))
        if not signal.is_complex():
            dtype = dtype.to_real()
        elif not dtype.is_complex:
            dtype = dtype.to_complex()
        if not len(rows):
            gap = radius.new_zeros(batch, dtype=dtype.to_real())
            return Solution(rows.new_zeros(batch + signal.shape[1:], dtype=dtype), gap == 0, gap, 0)

        # The solution is homogeneous, so these scales can be constants to autograd.
        if matrix is None:
            gain = bound_norm(measure, unknown)
        else:
            gain = float(length(matrix.detach()).max()) or 1.0
            matrix = matrix.detach() / gain
        measure = measure.divided(gain)

        def solve(rows: Tensor, radius: Tensor) -> tuple[Tensor, Tensor, int]:
            peak = nonzero(rows.detach().abs().amax(-1, keepdim=True))
            size = peak * nonzero(length(rows.detach() / peak))
            problem = Problem(measure, analysis, rows / size, (radius / size).clamp(max=2))
            with torch.no_grad():
                point, gap, n_steps = _solve(problem, matrix, rounding, tolerance, max_iterations)
            x = attach_gradient(problem, point, tolerance) if torch.is_grad_enabled() else point.x
            x = x * (size / gain)
            return (x if synthesis is None else synthesis.forward(x)).to(dtype), gap, n_steps

        chunk = _SIGNALS_PER_CHUNK if rows.is_cpu else len(rows)
        parts = map(solve, split_rows(rows, chunk), split_rows(radius, chunk), strict=True)
        solutions, gaps, n_steps = zip(*parts, strict=True)
    solution, gap = torch.cat(solutions).view(batch + signal.shape[1:]), torch.cat(gaps).view(batch)
    converged = judge_gaps(gap, tolerance, _REMEDY, stacklevel=3)
    return Solution(solution, converged, gap.to(dtype.to_real()), max(n_steps))


def _solve(
    problem: Problem, matrix: Tensor | None, rounding: float, tolerance: float, max_iterations: int
) -> tuple[Point, Tensor, int]:
    if matrix is None:
        return solve_matrix_free(problem, tolerance, max_iterations)
    if (
        problem.analysis is not None
        or matrix.dtype != torch.float64
        or not can_run_compiled(matrix)
    ):
        return solve_with_matrix(problem, matrix, rounding, tolerance, max_iterations)
    point, n_steps = follow_paths(problem, matrix, tolerance, max_iterations)
    gap = problem.gap(point).nan_to_num(math.inf)
    # Ties can mislead a path, and only the other solver can tell that none exists.
    failed = gap > tolerance
    if not failed.any():
        return point, gap, n_steps
    mended, gap[failed], n_iterations = solve_with_matrix(
        problem.select(failed), matrix, rounding, tolerance, max_iterations
    )
    point.x[failed], point.dual[failed] = mended.x, mended.dual
    return point, gap, max(n_steps, n_iterations)


def _check_maps(maps: dict[str, LinearMap]) -> list[Tensor]:
    """Give those of the maps that are matrices."""
    for name, given in maps.items():
        if isinstance(given, Tensor):
            check_numbers(name, given, ndim=2)
        elif not (
            isinstance(given, tuple | list) and len(given) == 2 and all(map(callable, given))
        ):
            raise TypeError(
                f"{name} must be a tensor, or a pair of functions (forward, adjoint); "
                f"got {type(given).__name__}."
            )
    return [given for given in maps.values() if isinstance(given, Tensor)]


def _radius_by_row(noise_level: float | Tensor, batch: torch.Size, rows: Tensor) -> Tensor:
    radius = torch.as_tensor(noise_level, dtype=rows.dtype.to_real(), device=rows.device)
    if not (radius >= 0).all():
        raise ValueError(f"noise_level must be 0 or more; got {noise_level}.")
    try:
        return radius.expand(batch).reshape(-1, 1)
    except RuntimeError:
        raise ValueError(
            f"noise_level must be one number, or have the batch's shape {tuple(batch)}; "
            f"got {tuple(radius.shape)}."
        ) from None
