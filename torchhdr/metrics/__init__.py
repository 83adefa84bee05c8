"""TorchMetrics metrics."""

from torchhdr.metrics.imputation import ImputationMAE, ImputationRMSE, ImputationWasserstein

__all__ = ["ImputationMAE", "ImputationRMSE", "ImputationWasserstein"]
