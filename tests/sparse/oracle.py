"""The same problems, handed to cvxpy."""

import cvxpy as cp
import numpy as np
import torch


def least_l1(matrix, y, noise_level=0.0, analysis=None, real=False):
    """Minimize |analysis @ x|_1 within noise_level of y."""
    x = cp.Variable(matrix.shape[1], complex=y.is_complex() and not real)
    residual = matrix.cpu().numpy() @ x - y.cpu().numpy()
    objective = cp.norm1(x if analysis is None else analysis.cpu().numpy() @ x)
    constraint = cp.norm(residual) <= noise_level if noise_level else residual == 0
    cp.Problem(cp.Minimize(objective), [constraint]).solve(solver="CLARABEL")
    return torch.tensor(x.value, device=y.device)


def semidefinite_dual(y, penalty, solver="CLARABEL"):
    """Give the value and the solution of the Concomitant Beurling Lasso's dual."""
    n = len(y)
    gram = cp.Variable((n + 1, n + 1), hermitian=True)
    dual = gram[:n, n]
    constraints = [gram >> 0, gram[n, n] == 1, cp.norm(dual) <= 1 / (penalty * np.sqrt(n))]
    constraints += [cp.sum(cp.diag(gram[:n, :n], lag)) == (lag == 0) for lag in range(n)]
    problem = cp.Problem(cp.Maximize(penalty * cp.real(y.cpu().numpy().conj() @ dual)), constraints)
    return problem.solve(solver=solver), torch.tensor(dual.value, device=y.device)
