"""How good a classifier's probabilities are."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from torchhdr.core.tasks import log_loss


class CalibrationScores(Metric):
    """Log loss, Brier score and expected calibration error, in constant memory.

    Call it on log-probabilities ``(n_rows, n_classes)`` and labels. The Brier score sums over
    the classes, and is halved for two, as in scikit-learn. The calibration error is the mean
    gap between confidence and accuracy, over even bins of the top class's probability.

    Example:
        >>> scores = CalibrationScores()(torch.tensor([[0.2, 0.8]]).log(), torch.tensor([1]))
        >>> scores["brier"], scores["calibration_error"]
        (tensor(0.0400), tensor(0.2000))
    """

    higher_is_better = False
    is_differentiable = False
    full_state_update = False
    sums: Tensor  # (5, n_bins): rows, confidence, hits, log loss and Brier score

    def __init__(self, n_bins: int = 15, **options: Any) -> None:
        super().__init__(**options)
        self.add_state("sums", torch.zeros(5, n_bins, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, log_probability: Tensor, labels: Tensor) -> None:
        probability, labels = log_probability.detach().double().exp(), labels.reshape(-1, 1)
        confidence, top = probability.max(1)
        loss = log_loss(log_probability.detach(), labels).double()
        brier = probability.square().sum(1) - 2 * torch.exp(-loss) + 1
        brier = brier / 2 if probability.shape[1] == 2 else brier
        terms = torch.stack([torch.ones_like(loss), confidence, top == labels[:, 0], loss, brier])
        n_bins = self.sums.shape[1]
        bins = (confidence * n_bins).long().clamp(0, n_bins - 1)
        self.sums = self.sums.index_add(1, bins, terms.to(self.sums))

    def compute(self) -> dict[str, Tensor]:
        self._pooled = self.sums  # only in here does it hold every process's rows
        count, confidence, hits, loss, brier = self.sums
        totals = {"log_loss": loss, "brier": brier, "calibration_error": (confidence - hits).abs()}
        return {name: (total.sum() / count.sum()).float() for name, total in totals.items()}

    def plot(self, ax: Any = None, label: str | None = None) -> tuple[Any, Any]:
        """Draw the reliability diagram, with markers that grow with their bins' rows."""
        from matplotlib import pyplot

        ax = ax or pyplot.subplots()[1]
        self.compute()
        count, confidence, hits = self._pooled[:3, self._pooled[0] > 0].cpu()
        (line,) = ax.plot(confidence / count, hits / count, label=label)
        ax.scatter(*line.get_data(), s=10 + 200 * count / count.sum(), color=line.get_color())
        ax.axline((0.5, 0.5), (1, 1), color="grey", linestyle=":")
        ax.set(xlabel="Confidence", ylabel="Accuracy")
        if label:
            ax.legend()
        return ax.figure, ax
