"""TorchMetrics metrics."""

from torchhdr.metrics.calibration import CalibrationScores
from torchhdr.metrics.imputation import ImputationMAE, ImputationRMSE, ImputationWasserstein

__all__ = ["CalibrationScores", "ImputationMAE", "ImputationRMSE", "ImputationWasserstein"]
