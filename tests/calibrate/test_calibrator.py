import numpy as np
import pytest
import torch
from torch.nn.functional import nll_loss, one_hot
from torch.testing import assert_close

from tests.calibrate.oracle import linear, refit_predictions
from torchhdr import SMPCalibrator


def overconfident(n_rows, n_classes):
    truth = 2 * torch.randn(n_rows, n_classes).double()
    return 5 * truth + 3, torch.distributions.Categorical(logits=truth).sample(), truth


@pytest.mark.parametrize(
    ("n_rows", "n_classes"), [(1, 2), (20, 2), (3000, 2), (1, 3), (20, 4), (100, 7)]
)
@pytest.mark.parametrize("kind", ["noisy", "separable", "backwards"])
@pytest.mark.parametrize("weight", [None, 1.0])
def test_table_matches_refits(n_rows, n_classes, kind, weight, device):
    logits, labels, _ = overconfident(n_rows, n_classes)
    labels = {"noisy": labels, "separable": logits.argmax(1), "backwards": logits.argmin(1)}[kind]
    queries = overconfident(5, n_classes)[0] * torch.tensor([[0.02], [0.2], [0.5], [1], [5]])
    both = torch.cat([logits, queries])
    z = both.diff() if n_classes == 2 else both - both.mean(1, keepdim=True)
    z = z / z[:n_rows].square().mean().sqrt()
    rows = linear(np.c_[z, np.full(len(z), 0.1)], 2) if n_classes == 2 else z[..., None]
    expected = refit_predictions(
        rows[:n_rows], labels, rows[n_rows:], 0.01, weight or 1 / n_classes
    )
    calibrator = SMPCalibrator(virtual_weight=weight).fit(logits.to(device), labels)
    for dtype in (torch.float64, torch.float32):
        actual = calibrator(queries.to(device, dtype)).exp().cpu()
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("n_classes", [2, 1000])
def test_recovers_the_true_probabilities_in_a_fixed_size(n_classes):
    logits, labels, truth = overconfident(2200, n_classes)
    calibrator = SMPCalibrator().fit(logits[200:], labels[200:])
    best = nll_loss(truth[:200].log_softmax(1), labels[:200])
    assert nll_loss(calibrator(logits[:200]), labels[:200]) < best + 0.02
    assert sum(tensor.numel() for tensor in calibrator.buffers()) < 800


def test_binary_logits_may_take_any_form():
    logits, labels, _ = overconfident(50, 2)
    expected = SMPCalibrator().fit(logits, labels)(logits)
    for form in (logits.diff(), logits.diff()[:, 0], 1e3 * logits, logits.log_softmax(1)):
        assert_close(SMPCalibrator().fit(form.numpy(), labels.bool())(form), expected)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_weights_count_rows(n_classes):
    logits, labels, _ = overconfident(2000, n_classes)
    weight = 1 + 2 * (labels == 0)
    weighted = SMPCalibrator().fit(logits, labels, weight)
    repeated = SMPCalibrator().fit(*(t.repeat_interleave(weight, 0) for t in (logits, labels)))
    assert_close(weighted(logits).exp(), repeated(logits).exp(), atol=2e-3, rtol=0)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("never", [-torch.inf, -1e9])
def test_hard_votes_become_their_rate_of_success(n_classes, never):
    labels = torch.arange(1200) % n_classes
    votes = torch.where(torch.arange(1200) < 900, labels, (labels + 1) % n_classes)
    logits = torch.where(one_hot(votes) == 1, 0.0, never)
    confidence = SMPCalibrator().fit(logits, labels)(logits).exp().amax(1)
    assert_close(confidence, torch.full((1200,), 0.75), atol=2e-3, rtol=0)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_nan_is_refused_in_fit_and_stays_in_its_row(n_classes):
    logits, labels, _ = overconfident(20, n_classes)
    calibrator = SMPCalibrator().fit(logits, labels)
    logits[0, 0] = torch.nan
    with pytest.raises(ValueError, match="no NaN"):
        calibrator.fit(logits, labels)
    assert calibrator(logits).isnan().all(1).tolist() == [True] + [False] * 19
    with pytest.raises(ValueError, match=f"fitted on {n_classes} classes; got 5"):
        calibrator(torch.ones(1, 5))


@pytest.mark.parametrize("mask", [-1e3, -65504])
def test_masks_and_wild_logits_do_not_set_the_scale(mask):
    _, labels, truth = overconfident(400, 10)
    masked = torch.cat([truth, torch.full((400, 1), mask)], 1)
    loss = nll_loss(SMPCalibrator().fit(masked, labels)(masked), labels)
    assert loss < nll_loss(truth.log_softmax(1), labels) + 0.01
    _, labels, truth = overconfident(400, 2)
    truth[0, labels[0]] = -mask
    loss = nll_loss(SMPCalibrator().fit(truth, labels)(truth), labels)
    assert loss < nll_loss(truth.log_softmax(1), labels) + 0.01
