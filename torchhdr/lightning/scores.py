"""The metrics reported for each task."""

import torch
from torch import Tensor
from torchmetrics import MeanAbsoluteError, MeanMetric, MeanSquaredError, Metric
from torchmetrics.classification import BinaryAUROC

from torchhdr.core.tasks import Task


class Scores:
    """The loss, with RMSE and MAE, or accuracy and, for two classes, AUC.

    Only the loss, which decides when to stop, takes the rows' weights.
    """

    def __init__(self, task: Task, device: torch.device) -> None:
        self.task = task
        # A NaN must show, not be skipped.
        metrics: dict[str, Metric] = {"loss": MeanMetric(nan_strategy="disable")}
        if task == "regression":
            metrics |= {"rmse": MeanSquaredError(squared=False), "mae": MeanAbsoluteError()}
        else:
            metrics["accuracy"] = MeanMetric()
        if task == "binary":
            metrics |= {"auc": BinaryAUROC(validate_args=False), "positives": MeanMetric()}
        self._metrics = {name: metric.to(device) for name, metric in metrics.items()}

    def update(self, outputs: Tensor, y: Tensor, losses: Tensor, weight: Tensor | None) -> None:
        """Add a batch of values or log-probabilities."""
        metrics, y = self._metrics, y.flatten()
        metrics["loss"].update(losses, torch.ones_like(losses) if weight is None else weight)
        if self.task == "regression":
            metrics["rmse"].update(outputs.flatten(), y.to(outputs.dtype))
            metrics["mae"].update(outputs.flatten(), y.to(outputs.dtype))
        else:
            metrics["accuracy"].update(outputs.argmax(-1) == y)
        if self.task == "binary":
            metrics["auc"].update(outputs[:, 1].exp().clamp(max=1), y.long())
            metrics["positives"].update(y.float())

    def compute(self) -> dict[str, Tensor]:
        """Give the results over all processes."""
        metrics = dict(self._metrics)
        # With one class only, AUC is undefined, and TorchMetrics would give 0.
        if self.task == "binary" and not 0 < metrics.pop("positives").compute() < 1:
            del metrics["auc"]
        return {name: metric.compute() for name, metric in metrics.items()}
