"""SMP by its definition: one refit, by SciPy, for each query and label."""

import numpy as np
from scipy import optimize, special


def refit_predictions(jacobians, labels, queries, penalty, weight=1.0, offsets=None):
    """Logits are ``offset + jacobian @ w``; jacobians are ``(n, n_classes, n_parameters)``."""
    jacobians, labels, queries = (np.asarray(a) for a in (jacobians, labels, queries))
    n, n_classes, size = jacobians.shape
    offset, query_offsets = offsets or (np.zeros((n, n_classes)), np.zeros(queries.shape[:2]))
    counts, scores = np.r_[np.ones(n), weight], np.empty(queries.shape[:2])
    for i, label in np.ndindex(scores.shape):
        rows, shift = np.r_[jacobians, queries[i : i + 1]], np.r_[offset, query_offsets[i : i + 1]]
        codes = np.eye(n_classes)[np.r_[labels, label]]

        def logs(w, rows=rows, shift=shift):
            return special.log_softmax(shift + rows @ w, 1)

        def objective(w, rows=rows, codes=codes, logs=logs):
            value = -counts @ (logs(w) * codes).sum(1) + penalty * w @ w / 2
            residual = counts[:, None] * (np.exp(logs(w)) - codes)
            return value, np.einsum("nk,nkp->p", residual, rows) + penalty * w

        options = {"gtol": 1e-11}
        w = optimize.minimize(objective, np.zeros(size), jac=True, options=options).x
        scores[i, label] = logs(w)[-1, label] - penalty / (n + 1) * w @ w / 2
    return special.softmax(scores, 1)


def linear(x, n_classes):
    """The jacobians of logistic regression, or of softmax regression with all its rows."""
    x = np.asarray(x)
    layout = np.array([[0.0], [1.0]]) if n_classes == 2 else np.eye(n_classes)
    return np.einsum("kl,nd->nkld", layout, x).reshape(len(x), n_classes, -1)
