"""Square matrices ``(*, d, d)``."""

import torch
from torch import Tensor


def identity(size: int, like: Tensor) -> Tensor:
    """Give an identity matrix with the type and device of ``like``."""
    return torch.eye(size, dtype=like.dtype, device=like.device)


def ridged(matrices: Tensor, ridge: Tensor | float) -> Tensor:
    """Add a number, or one for each column, to the diagonals."""
    return matrices + ridge * identity(matrices.shape[-1], matrices)


def invert(matrices: Tensor) -> Tensor:
    """Invert positive definite matrices."""
    if not torch.compiler.is_exporting():
        return torch.cholesky_inverse(torch.linalg.cholesky_ex(matrices).L)
    # ONNX has no factorization. Sweeping on each pivot in turn gives minus the inverse.
    for pivot, unit in enumerate(identity(matrices.shape[-1], matrices)):
        column = matrices[..., pivot] - unit
        update = column[..., None] * column[..., None, :] / matrices[..., pivot, pivot, None, None]
        matrices = matrices - update - 2 * unit[:, None] * unit
    return -matrices
