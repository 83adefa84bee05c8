import numpy as np
import pytest
import torch
from torch.nn.functional import nll_loss

from tests.calibrate.oracle import linear, refit_predictions
from torchhdr import SMPCalibrator, SMPHead


def network_outputs(n_rows, n_classes):
    """Features, labels, and overconfident logits that overlook the last feature."""
    features, weights = torch.randn(n_rows, 6).double(), torch.randn(6, n_classes).double()
    weights[-1] = 2 * torch.linspace(-1, 1, n_classes)
    labels = torch.distributions.Categorical(logits=features @ weights).sample()
    return features, labels, 4 * features[:, :-1] @ weights[:-1]


@pytest.mark.parametrize("n_classes", [2, 3])
def test_matches_refits_around_the_calibrated_logits(n_classes, device):
    features, labels, logits = network_outputs(45, n_classes)
    offsets = SMPCalibrator().fit(logits[:40], labels[:40])(logits).numpy()
    scaled = (features - features[:40].mean(0)) / features[:40].std(0, correction=0)
    rows = linear(np.c_[scaled, np.ones(45)], n_classes)
    expected = refit_predictions(
        rows[:40], labels[:40], rows[40:], 2.0, 1 / n_classes, (offsets[:40], offsets[40:])
    )
    features, logits = features.to(device), logits.to(device)
    head = SMPHead(penalty=2.0).fit(features[:40], labels[:40], logits[:40])
    np.testing.assert_allclose(head(features[40:], logits[40:]).exp().cpu(), expected, atol=1e-4)


@pytest.mark.parametrize("exact", [True, False])
def test_learns_what_the_logits_overlook_and_little_from_noise(exact):
    features, labels, logits = network_outputs(1300, 3)
    alone = nll_loss(SMPCalibrator().fit(logits[:300], labels[:300])(logits[300:]), labels[300:])

    def loss(features):
        head = SMPHead(exact=exact).fit(features[:300], labels[:300], logits[:300])
        assert len(head.features) == 300 * exact
        return nll_loss(head(features[300:], logits[300:]), labels[300:])

    assert loss(features) < alone - 0.1
    assert loss(torch.randn(1300, 20)) < alone + 0.02


def test_absent_class_and_constant_features_stay_finite():
    head = SMPHead().fit(torch.ones(5, 2), torch.zeros(5), n_classes=3)
    probability = head(torch.ones(1, 2)).exp()[0]
    assert probability[0] > 0.7
    assert probability[1] == pytest.approx(probability[2].item(), abs=1e-4)
    assert probability[1] > 0.01


def test_gradients_reach_features_and_logits():
    features, labels, logits = network_outputs(32, 3)
    head = SMPHead(penalty=1.0, tolerance=1e-11).fit(features[2:], labels[2:], logits[2:])
    inputs = [t[:2].clone().requires_grad_() for t in (features, logits)]
    assert torch.autograd.gradcheck(head, inputs)


def test_logits_are_needed_exactly_if_fit_had_them():
    features, labels, logits = network_outputs(20, 2)
    with pytest.raises(ValueError, match="needs logits"):
        SMPHead().fit(features, labels, logits)(features)
    with pytest.raises(ValueError, match="cannot use logits"):
        SMPHead().fit(features, labels)(features, logits)
    with pytest.raises(RuntimeError, match="SMPHead is empty"):
        SMPHead()(features)
