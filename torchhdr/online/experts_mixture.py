"""Models as experts."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from torchhdr.core.checks import as_labels, check_finite
from torchhdr.core.fitted import evaluating
from torchhdr.core.tasks import log_probabilities
from torchhdr.online.experts import DecreasingHedge, ExpertRule
from torchhdr.online.experts_growing import GrowingHedge, GrowingMarkovHedge

_LEAST_LOG_PROBABILITY = -700.0  # an expert that rules out the truth loses much, but not infinity


class ExpertMixture(nn.Module):
    """Combine models along a stream, by the weights of a rule. Models may join at any time.

    Classifiers give logits ``(n_rows, n_classes)``, or for two classes ``(n_rows,)`` or
    ``(n_rows, 1)``, and are judged by log loss. With ``bounds``, models give one value a row,
    which is clamped to them and judged by squared error. They run without dropout or gradients.

    To reload a mixture, build it with as many models of the same kinds, then load its state.

    Args:
        models: The first experts.
        rule: A rule without experts; if None, :class:`GrowingMarkovHedge`.
        bounds: The lowest and highest target, for regression.

    Shape:
        input: whatever the models take, with rows first
        output: log-probabilities ``(n_rows, n_classes)``, or values ``(n_rows,)``
    """

    def __init__(
        self,
        models: Iterable[nn.Module] = (),
        *,
        rule: ExpertRule | None = None,
        bounds: tuple[float, float] | None = None,
    ) -> None:
        super().__init__()
        self.rule = GrowingMarkovHedge() if rule is None else rule
        if self.rule.n_experts:
            raise ValueError("The rule must start without experts: the mixture adds them.")
        if bounds is None and isinstance(rule, DecreasingHedge):
            raise ValueError("DecreasingHedge needs a bounded loss, unlike log loss. Use AdaHedge.")
        if bounds is not None and not -torch.inf < bounds[0] < bounds[1] < torch.inf:
            raise ValueError(f"bounds must be finite, the lowest first; got {bounds}.")
        self.bounds, self.models = bounds, nn.ModuleList(models)
        if self.models:
            self.rule.add_experts(len(self.models))

    def add(self, model: nn.Module) -> None:
        """Add the ``model`` itself, which you may go on training."""
        if not isinstance(model, nn.Module):
            raise TypeError(f"An expert must be an nn.Module; got {type(model).__name__}.")
        self.rule.add_experts()
        self.models.append(model)

    def add_checkpoint(self, model: nn.Module) -> None:
        """Add a frozen copy of the ``model`` as it is now."""
        frozen = copy.deepcopy(model).requires_grad_(False)
        frozen.zero_grad()
        self.add(frozen)

    def forward(self, x: Tensor) -> Tensor:
        forecasts = self._forecasts(x)
        return self._mix(forecasts, self.rule.weights[None])

    def update(self, x: Tensor, y: Tensor) -> Tensor:
        """Play each row as a round. Call this before any of the models trains on these rows.

        Args:
            x: What the models take.
            y: ``(n_rows,)``, labels from 0, or values within ``bounds``.

        Returns:
            The prediction for each row, made knowing only the targets before it.
        """
        forecasts = self._forecasts(x)
        y = torch.as_tensor(y, device=forecasts.device)
        if self.bounds is None:
            labels = as_labels(y, len(forecasts), forecasts.shape[1])[0]
            rows = torch.arange(len(labels), device=labels.device)
            losses = -forecasts[rows, labels].double().clamp(min=_LEAST_LOG_PROBABILITY)
            return self._mix(forecasts, self.rule.update(losses))

        low, high = self.bounds
        if y.shape not in ((len(forecasts),), (len(forecasts), 1)):
            raise ValueError(f"y must have shape ({len(forecasts)},); got {tuple(y.shape)}.")
        check_finite(y=y)
        if ((y < low) | (y > high)).any():
            raise ValueError(
                f"y runs from {y.min():g} to {y.max():g}, beyond bounds={self.bounds}."
            )
        # DecreasingHedge wants a range of 1; the growing rules, exp-concavity.
        unit = (high - low) ** 2 * (1 if isinstance(self.rule, DecreasingHedge) else 2)

        def loss(values: Tensor) -> Tensor:
            return ((values.double() - y.reshape(-1, 1)).square() / unit).clamp(max=1)

        if isinstance(self.rule, GrowingHedge):
            played = self.rule.update(
                loss(forecasts), lambda w: loss(self._mix(forecasts, w)[:, None])
            )
        else:
            played = self.rule.update(loss(forecasts))
        return self._mix(forecasts, played)

    def _forecasts(self, x: Tensor) -> Tensor:
        """Give log-probabilities ``(n_rows, n_classes, n_experts)``, or ``(n_rows, n_experts)``."""
        if not self.models:
            raise RuntimeError("The mixture has no model yet. Call add or add_checkpoint.")
        if len(self.models) != self.rule.n_experts:
            raise RuntimeError(f"{len(self.models)} models face {self.rule.n_experts} weights.")
        with evaluating(self.models):
            outputs = [model(x) for model in self.models]
        outputs = [output[:, None] if output.ndim == 1 else output for output in outputs]
        outputs = [
            output.to(torch.promote_types(output.dtype, torch.float32)) for output in outputs
        ]
        if self.bounds is None:
            outputs = [
                log_probabilities("binary" if logits.shape[-1] == 1 else "multiclass", logits)
                for logits in outputs
            ]
        shapes = {output.shape[1:] for output in outputs}
        if len(shapes) > 1 or outputs[0].ndim != 2 or (self.bounds and shapes != {(1,)}):
            raise ValueError(
                "The models must all give one value a row, or logits for the same classes; "
                f"got shapes {[tuple(output.shape) for output in outputs]}."
            )
        forecasts = torch.stack(outputs, -1)
        return forecasts if self.bounds is None else forecasts[:, 0].clamp(*self.bounds)

    def _mix(self, forecasts: Tensor, weights: Tensor) -> Tensor:
        if self.bounds is None:
            return (forecasts + weights.log().to(forecasts)[:, None]).logsumexp(-1)
        return (forecasts * weights.to(forecasts)).sum(-1)
