import copy

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.nn import functional
from torch.testing import assert_close

from tests.online.streams import labelled_rows
from torchhdr import StochasticNewton
from torchhdr.online.curvature import Curvature, absorb, residuals

LOSSES = {
    "regression": lambda scores, y: (scores - y).square().sum() / 2,
    "binary": lambda s, y: functional.binary_cross_entropy_with_logits(s, y, reduction="sum"),
    "multiclass": lambda s, y: functional.cross_entropy(s, y[:, 0].long(), reduction="sum"),
}


@pytest.mark.parametrize("gain", [1.0, 3.0])
@pytest.mark.parametrize("n_rows", [1, 3, 40], ids=["rank one", "low rank", "summed"])
@pytest.mark.parametrize("task", LOSSES)
def test_updates_invert_the_hessian_that_autograd_finds(task, n_rows, gain, device):
    weights = torch.randn(3 if task == "multiclass" else 1, 5).double().to(device)
    rows, y = torch.randn(n_rows, 5).to(weights), torch.randint(2, (n_rows, 1)).to(weights)
    root, scores = torch.randn(2 * [weights.numel()]).to(weights), rows @ weights.T

    def loss(flat):
        return LOSSES[task](rows @ flat.view_as(weights).T, y)

    hessian = torch.autograd.functional.hessian(loss, weights.flatten())
    gradient = torch.autograd.functional.jacobian(loss, weights.flatten())
    before = (root @ root.T).inverse()
    block = Curvature.at(task, rows, scores, 0.0)
    new_root, step = absorb(root, block, residuals(task, scores, y), gain)
    assert_close(new_root @ new_root.T, (before + hessian).inverse())
    assert_close(root @ step[0], torch.linalg.solve(before / gain + hessian, gradient))


def test_regression_equals_least_squares_whatever_the_batches(device):
    x = (torch.randn(3000, 3).double() + 100) * torch.tensor([1e-6, 1, 1e6])
    y = 1e9 + x @ torch.tensor([[1e6, 0], [2, 1], [0, 1e-6]]).double() + torch.randn(3000, 2)
    model, sizes = StochasticNewton().to(device), [1] * 20 + [979, 2, 1, 1998]
    for batch in zip(x.to(device).split(sizes), y.to(device).split(sizes), strict=True):
        model.update(*batch)
    z = (x - x.mean(0)) / x.std(0)
    expected = torch.linalg.lstsq(z, y - y.mean(0)).solution
    assert_close(model.coefficients()[0].cpu() * x.std(0), expected.T, atol=1e-6, rtol=0)
    assert_close(model(x.to(device)).cpu(), y.mean(0) + z @ expected, atol=1e-5, rtol=0)
    assert not len(model.held)


@pytest.mark.parametrize("averaged", [False, True])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_one_pass_nears_the_batch_fit_on_ill_conditioned_rows(n_classes, averaged, device):
    x, y, truth = labelled_rows(20_000, n_classes)
    task = "binary" if n_classes == 2 else "multiclass"
    model = StochasticNewton(5, task, n_classes=n_classes, averaged=averaged).to(device)
    rows, labels = torch.from_numpy(x).to(device), torch.from_numpy(y).to(device)
    for batch in zip(rows.split(500), labels.split(500), strict=True):
        model.update(*batch)
    peer = LogisticRegression(alpha=1e-8, solver="newton-cholesky").fit(x - 10, y)
    batch = peer.predict_proba(x - 10)
    ours = model.predict(rows).numpy(force=True)
    assert (batch * np.log(batch / ours)).sum() < 0.3 * (truth * np.log(truth / batch)).sum()


def test_columns_that_wake_up_late_and_large_do_no_harm():
    x = torch.randn(4000, 3).double()
    x[:2000, 1], x[2000:, 1] = 0.1, 1e6 * x[2000:, 1]
    x[:, 2] = x[:, 1]
    y, model = x[:, 0] + 1e-6 * x[:, 1], StochasticNewton()
    for batch in zip(*(part.split([2000, 1, 2, 1997]) for part in (x, y)), strict=True):
        model.update(*batch)
    assert_close(model(x)[:, 0], y, atol=1e-5, rtol=0)


def test_separable_classes_and_a_late_class_are_learned():
    x = torch.randn(12_000, 2)
    x[:9000, 1] = -x[:9000, 1].abs()
    y = torch.where(x[:, 1] > 1, 2, (x[:, 0] > 0).long())
    model = StochasticNewton(2, "multiclass", n_classes=3)
    for batch in zip(x.split(250), y.split(250), strict=True):
        model.update(*batch)
    assert (model(x).argmax(1) == y)[9000:].float().mean() > 0.9


def test_holes_that_go_together_share_one_learned_shift():
    x = torch.randn(500, 3).double()
    holes = torch.rand(500) < 0.3
    y = x[:, 2] + 4 * holes
    x[holes, :2] = torch.nan
    model = StochasticNewton()
    model.update(x, y)
    assert model.flagged.tolist() == [0]
    assert_close(model(x)[:, 0], y, atol=1e-5, rtol=0)


def test_bad_batches_are_named_and_change_nothing():
    model, x, y = StochasticNewton(task="binary"), torch.randn(20, 2), torch.arange(20) % 2
    with pytest.raises(RuntimeError, match="empty"):
        model(x)
    model.update(x, y)
    before = copy.deepcopy(model.state_dict())
    for batch, message in [
        ((x, y + 1), "too large for 2"),
        ((x, y / 0), "NaN or infinity"),
        ((x / 0, y), "infinite"),
        ((x[:, :1], y), "2 columns"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.update(*batch)
    assert_close(model.state_dict(), before, atol=0, rtol=0)
    with pytest.raises(ValueError, match="needs n_classes"):
        StochasticNewton(task="multiclass")
    with pytest.raises(ValueError, match="limit is 4,000"):
        StochasticNewton(0, "multiclass", n_classes=100).update(torch.randn(20, 50), y)


@pytest.mark.parametrize("task", ["regression", "binary"])
@pytest.mark.parametrize("start", [0.0, torch.nan])
def test_a_column_that_first_varies_late_may_be_in_any_units(task, start, device):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(6000, 2, generator=generator, dtype=torch.float64)
    x[:2000, 0] = 0.0
    y = x @ x.new_tensor([2.0, -1.0])
    y = y if task == "regression" else y.sigmoid().bernoulli(generator=generator)
    x[:2000, 0] = start

    def weights(units):
        model, rows = StochasticNewton(2, task).to(device), (5 + x) * x.new_tensor(units)
        for batch in zip(rows.to(device).split(500), y.to(device).split(500), strict=True):
            model.update(*batch)
        return model.coefficients()[0][0].cpu() * x.new_tensor(units)

    tiny = weights([1e-7, 1.0])
    assert_close(tiny, weights([1.0, 1.0]))
    assert tiny.tolist() == pytest.approx([2, -1], rel=1e-6 if task == "regression" else 0.15)
