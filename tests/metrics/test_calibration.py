import pytest
import torch
from sklearn import metrics
from torchmetrics.functional.classification import multiclass_calibration_error

from torchhdr.metrics import CalibrationScores


@pytest.mark.parametrize("n_classes", [2, 4])
def test_scores_match_other_libraries(n_classes):
    logs, labels = torch.randn(300, n_classes).log_softmax(1), torch.randint(n_classes, (300,))
    scores = CalibrationScores()
    for batch in zip(logs.split(70), labels.split(70), strict=True):
        scores.update(*batch)
    expected = {
        "log_loss": metrics.log_loss(labels, logs.exp()),
        "brier": sum(
            metrics.brier_score_loss(labels == k, logs[:, k].exp())
            for k in ([1] if n_classes == 2 else range(n_classes))
        ),
        "calibration_error": float(multiclass_calibration_error(logs.exp(), labels, n_classes)),
    }
    assert {k: float(v) for k, v in scores.compute().items()} == pytest.approx(expected, 1e-5)
