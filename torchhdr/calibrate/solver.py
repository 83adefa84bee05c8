"""The Sample Minmax Predictor for logistic and softmax models (Mourtada and Gaïffas, 2022)."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torchhdr.calibrate.logistic import (
    RidgeFit,
    RidgeLoss,
    curvature,
    fit_ridge,
    label_codes,
    partition,
    solve,
)
from torchhdr.calibrate.minimize import minimize
from torchhdr.calibrate.quadratic import label_log_likelihoods, pull, stiffness
from torchhdr.calibrate.refits import Refits, score_reach
from torchhdr.core.checks import (
    as_floats,
    as_labels,
    check_finite,
    check_not_negative,
    check_positive,
)
from torchhdr.core.solution import Solution

_MIN_CHEAP_STEPS = 20


def smp_predict(
    x: Tensor,
    labels: Tensor,
    queries: Tensor,
    *,
    penalty: float | Tensor = 1.0,
    virtual_weight: float = 1.0,
    n_classes: int | None = None,
    exact: bool = True,
    tolerance: float = 1e-4,
) -> Solution:
    """Give SMP's log-probabilities, as if the model were refitted for each query and label.

    With ``F`` the summed log loss plus ``penalty * |w|^2 / 2``, let ``w_y`` minimize
    ``F(w) + virtual_weight * loss(w; query, y)``. The probability of ``y`` is proportional to
    ``exp(-loss(w_y; query, y) - penalty * |w_y|^2 / (2 n + 2))``. There is no intercept: append
    a column of ones. First derivatives in ``x``, ``queries`` and ``penalty`` are implicit.

    Args:
        x: ``(n_rows, n_features)``.
        labels: ``(n_rows,)``, from 0.
        queries: ``(n_queries, n_features)``.
        penalty: scikit-learn's ``1 / C``. At 0 this is plain SMP.
        virtual_weight: 1 in the paper; 0 gives the ridge fit alone.
        n_classes: If None, the largest label plus one, and at least 2.
        exact: If false, ``F`` is replaced by its quadratic model. The cost no longer grows
            with the rows, but predictions are too flat on nearly separable ones.
        tolerance: The largest error allowed in a probability.

    Returns:
        Log-probabilities ``(n_queries, n_classes)``. Each query's ``gap`` is a proven bound
        on the error of its probabilities; without ``exact`` it is NaN.

    Example:
        >>> x = torch.tensor([[-2.0, 1], [-1, 1], [1, 1], [2, 1]])
        >>> result = smp_predict(x, torch.tensor([0, 0, 1, 1]), torch.tensor([[3.0, 1]]), penalty=0)
        >>> result.solution.exp().round(decimals=3), result.converged
        (tensor([[0.2520, 0.7480]]), tensor([True]))
    """
    x, queries = as_floats(x), as_floats(queries)
    check_finite(x=x, queries=queries)
    if x.ndim != 2 or queries.shape[1:] != x.shape[1:] or not x.numel():
        raise ValueError(
            "x and queries must be matrices with the same columns, and x not empty; "
            f"got {tuple(x.shape)} and {tuple(queries.shape)}."
        )
    check_positive(tolerance=tolerance)
    loss = make_loss(x, labels, n_classes, penalty)
    predictor = Predictor.from_fit(loss, fit_ridge(loss), virtual_weight, exact, tolerance)
    result = predictor(queries.double(), loss.offset.new_zeros(len(queries), loss.n_scores))
    dtype = torch.promote_types(queries.dtype, torch.float32)
    return result._replace(solution=result.solution.to(dtype))


def make_loss(
    x: Tensor, labels: Tensor, n_classes: int | None, penalty: float | Tensor
) -> RidgeLoss:
    """Check the labels and the penalty, and set up the loss, with no offset or weights."""
    labels, n_classes = as_labels(labels, len(x), n_classes)
    check_not_negative(penalty=penalty)
    x = x.double()
    codes = label_codes(1 if n_classes == 2 else n_classes, x)[labels.to(x.device)]
    loss = RidgeLoss(x, codes, torch.zeros_like(codes), x.new_ones(len(x)), x.new_ones(()))
    return loss.with_penalty(penalty)


@dataclass(frozen=True)
class Predictor:
    """All that SMP needs to answer queries; :func:`smp_predict` explains the options."""

    loss: RidgeLoss
    fit: RidgeFit
    row_reach: Tensor
    virtual_weight: float
    exact: bool
    tolerance: float

    @classmethod
    def from_fit(
        cls, loss: RidgeLoss, fit: RidgeFit, virtual_weight: float, exact: bool, tolerance: float
    ) -> Predictor:
        """Measure what the certificate needs to know of the training rows."""
        check_not_negative(virtual_weight=virtual_weight)
        with torch.no_grad():
            chunks = loss.features.split(fit.rows_per_chunk(loss.n_scores))
            reach = torch.cat([score_reach(fit.response(rows)[1]) for rows in chunks]).max()
        return cls(loss, fit, reach.clamp(min=1e-30), virtual_weight, exact, tolerance)

    def __call__(self, features: Tensor, offset: Tensor) -> Solution:
        """Give log-probabilities for float64 queries."""
        shape = (len(features), max(2, self.loss.n_scores))
        if not len(features):
            return Solution(features.new_empty(shape), offset[:, 0] > 0, offset[:, 0], 0)
        if self.exact:
            tensors = [getattr(self.loss, field.name) for field in fields(self.loss)]
            needs_graph = torch.is_grad_enabled()
            scores, gaps, n_iterations = _ExactScores.apply(
                self, needs_graph, features, offset, *tensors
            )
            gap = gaps.view(shape).amax(1)
        else:
            size = self.fit.rows_per_chunk(self.loss.n_scores)
            chunks = zip(features.split(size), offset.split(size), strict=True)
            scores = torch.cat([self._quadratic_scores(*chunk) for chunk in chunks])
            gap, n_iterations = torch.full_like(offset[:, 0], torch.nan), 0
        converged = gap <= self.tolerance if self.exact else scores.isfinite().all(1)
        return Solution(scores.view(shape).log_softmax(1), converged, gap, n_iterations)

    def _quadratic_refits(self, features: Tensor, offset: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Give each label's coefficients and scores, and each query's response."""
        scores, (moves, response) = self.fit.scores(features, offset), self.fit.response(features)
        force = pull(scores, response, self.virtual_weight, min(1e-4, self.tolerance) / 4)
        return self.fit.coefficients + force @ moves, scores[:, None] + force @ response, response

    def _quadratic_scores(self, features: Tensor, offset: Tensor) -> Tensor:
        coefficients, scores, _ = self._quadratic_refits(features, offset)
        penalty = self.loss.penalty / (self.loss.weight.sum() + 1)
        return label_log_likelihoods(scores) - penalty * coefficients.square().sum(2) / 2

    def refits(self, features: Tensor, offset: Tensor) -> Iterator[tuple[Refits, Tensor]]:
        """Give the problems in order, in chunks, each with the quadratic model's answer."""
        loss, weight = self.loss, self.virtual_weight
        codes = label_codes(loss.n_scores, features)
        size = self.fit.rows_per_chunk(loss.n_scores)
        for rows, shift in zip(features.split(size), offset.split(size), strict=True):
            with torch.no_grad():
                start, scores, response = self._quadratic_refits(rows, shift)
                probability = partition(scores)[1]
                system = stiffness(probability, response[:, None], weight)
                correction = solve(system, weight * curvature(probability)).flatten(0, 1)
                reach = score_reach(response).repeat_interleave(len(codes))
            rows, shift = (t.repeat_interleave(len(codes), 0) for t in (rows, shift))
            labels = codes.repeat(len(start), 1)
            pairs = Refits(
                loss, weight, rows, shift, labels, self.fit, self.row_reach, reach, correction
            )
            yield pairs, start.flatten(0, 1)

    @property
    def pairs_per_pass(self) -> int:
        """How many refits may pass over the training rows together."""
        loss = self.loss
        # A CPU wants the scores in its cache, but enough of them for an efficient product.
        budget = 2**19 if loss.codes.is_cpu else 2**26
        n_pairs = max(budget // (loss.codes.numel() + 8 * loss.n_parameters), 1)
        return max(n_pairs, min(128, 2**23 // len(loss.codes)) // loss.n_scores)


class _ExactScores(torch.autograd.Function):
    """Solves without a graph, and differentiates chunk by chunk, only when asked to."""

    @staticmethod
    def forward(
        ctx: Any, predictor: Predictor, needs_graph: bool, *inputs: Tensor
    ) -> tuple[Tensor, Tensor, int]:
        predictor = replace(predictor, loss=predictor.loss.map(Tensor.detach))
        # By then, Newton's costlier steps have paid for themselves.
        n_cheap_steps = max(_MIN_CHEAP_STEPS, predictor.loss.n_parameters // 2)
        tolerance = predictor.tolerance
        scores, gaps, n_iterations, ctx.minima = [], [], 0, []
        for pairs, start in predictor.refits(*inputs[:2]):
            minima, gap = start.clone(), pairs.gap_unseen(start, tolerance)
            unproven = (gap > tolerance).nonzero().flatten()
            for rest in filter(len, unproven.split(predictor.pairs_per_pass)):
                minima[rest], _, gap[rest], n_steps = minimize(
                    pairs.take(rest), start[rest], tolerance=tolerance, n_cheap_steps=n_cheap_steps
                )
                n_iterations = max(n_iterations, n_steps)
            scores.append(pairs.score(minima))
            gaps.append(gap)
            if needs_graph and any(ctx.needs_input_grad):
                ctx.minima.append(minima)
        ctx.predictor = predictor
        ctx.save_for_backward(*inputs)
        ctx.mark_non_differentiable(gap := torch.cat(gaps))
        return torch.cat(scores), gap, n_iterations

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scores_grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[2:]
        inputs = [
            t.detach().requires_grad_(w) for t, w in zip(ctx.saved_tensors, wanted, strict=True)
        ]
        grads = scores_grad.split([len(minima) for minima in ctx.minima])
        with torch.enable_grad():
            chunks = replace(ctx.predictor, loss=RidgeLoss(*inputs[2:])).refits(*inputs[:2])
            for (pairs, _), minima, grad in zip(chunks, ctx.minima, grads, strict=True):
                for first in range(0, len(minima), size := ctx.predictor.pairs_per_pass):
                    part = slice(first, first + size)
                    # Parts share the start of the graph.
                    scores = pairs.take(part).differentiable_score(minima[part])
                    scores.backward(grad[part], retain_graph=True)
        return None, None, *(tensor.grad for tensor in inputs)
