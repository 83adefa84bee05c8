import itertools

import pytest
import torch
from torch.testing import assert_close

from tests.online.streams import (
    COEFFICIENTS,
    COVARIANCE,
    collinear_rows,
    excess_risk,
    gaussian_rows,
)
from torchhdr import DebiasedLinear
from torchhdr.online.debiased import debiased_loss
from torchhdr.online.polynomial import Monomials
from torchhdr.online.sgd import DebiasedSGD, falling_step, gradient_noise

MASKS = torch.tensor(list(itertools.product([False, True], repeat=3)))  # true where observed


@pytest.mark.parametrize("case", ["independent", "dependent", "polynomial"])
def test_loss_and_gradient_are_unbiased_over_all_masks(case, device):
    own = torch.tensor([0.3, 0.6, 0.9]).double()
    chances = torch.where(MASKS, own, 1 - own).prod(1)
    if case == "dependent":
        chances = torch.rand(8).double().softmax(0)
    terms = Monomials(torch.zeros(3), range(3), 3 if case == "polynomial" else 1)
    raw = torch.randn(5, 3).double()
    masked = torch.stack([terms.expand(raw.where(mask, torch.nan)) for mask in MASKS]).to(device)
    x, y, chances = masked[-1], torch.randn(5, 2).double().to(device), chances.to(device)
    seen = masked[:, 0].isfinite().double()
    rates = own.to(device) if case == "independent" else seen.T * chances @ seen
    weight, bias = (torch.randn(*size).to(x).requires_grad_() for size in ((2, x.shape[1]), (2,)))

    expected = (x @ weight.T + bias - y).square().sum(1).mean() / 2
    mean = chances @ torch.stack([debiased_loss(rows, y, weight, bias, rates) for rows in masked])
    assert_close(mean, expected)
    assert_close(*(torch.autograd.grad(loss, (weight, bias)) for loss in (mean, expected)))


def test_the_modules_gradient_is_that_of_complete_rows_when_each_has_every_mask():
    x, y = 100 + 7 * torch.randn(200, 3).double(), torch.randn(200).double()
    holes = torch.cat([x.where(mask, torch.nan) for mask in MASKS])
    gradients = []
    for batch in (x, y), (holes, y.repeat(8)):
        model = DebiasedLinear(3, penalty=0.1).double()
        model.observe(*batch)
        model.weight.data = torch.tensor([[1.0, -2.0, 3.0]]).double()
        model.loss(*batch).backward()
        gradients.append(model.weight.grad)
    assert_close(*gradients)


def train(model, x, y, optimizer, n_epochs=1, batch_size=200):
    x, y = (torch.from_numpy(part).to(model.weight.device) for part in (x, y))
    batches = n_epochs * list(zip(x.split(batch_size), y.split(batch_size), strict=True))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(batches))
    for batch in batches:
        optimizer.zero_grad()
        model.loss(*batch).backward()
        optimizer.step()
        schedule.step()
    return model


@pytest.mark.parametrize(("optimizer", "rate"), [(torch.optim.SGD, 0.2), (torch.optim.Adam, 0.05)])
def test_any_optimizer_finds_the_coefficients_in_any_units(optimizer, rate, device):
    (x, y), units = gaussian_rows(30_000, blocks=True), [1e-4, 1, 1e3, 5]
    model = DebiasedLinear(4).to(device)
    train(model, (x + 50) * units, y, optimizer(model.parameters(), rate))
    weight, intercept = (part.numpy(force=True) for part in model.coefficients())
    assert excess_risk(weight * units) < 3e-3
    assert intercept + 50 * (weight * units).sum() == pytest.approx(3, abs=0.1)

    # Only the first cell is known, so the rest follow their regression on it.
    row = torch.tensor([[52e-4, torch.nan, torch.nan, torch.nan]], device=device)
    mean, variance = model.mean_and_variance(row)
    slope = COVARIANCE[0] @ COEFFICIENTS
    assert mean.item() == pytest.approx(3 + 2 * slope, abs=0.1 * y.std())
    total = 1 + COEFFICIENTS @ COVARIANCE @ COEFFICIENTS
    assert variance.item() == pytest.approx(total - slope**2, rel=0.06)


@pytest.mark.parametrize("table_size", [None, 100])
def test_many_epochs_on_collinear_rows_stay_bounded(table_size):
    model = DebiasedLinear(6, table_size=table_size)
    train(model, *collinear_rows(100), torch.optim.SGD(model.parameters(), 0.2), 200)
    assert torch.linalg.eigvalsh(model.statistics.moments.second_moments()[:6, :6])[0] < -0.05
    assert model.coefficients()[0].norm() < 2


def test_losses_may_be_summed_across_a_refresh():
    model, x = DebiasedLinear(2), torch.randn(50, 2)
    (model.loss(x[:10], x[:10, 0]) + model.loss(x, x[:, 0])).backward()
    assert model.weight.grad[0, 0] < -1


def test_bad_batches_are_named_and_change_nothing():
    model, x, y = DebiasedLinear(2), torch.randn(9, 2), torch.randn(9)
    with pytest.raises(RuntimeError, match="seen no rows"):
        model.eval().loss(x, y)
    model.train().loss(x.index_fill(1, torch.tensor(1), torch.nan), y)
    for batch, message in [
        ((x, y / 0), "NaN or infinity"),
        ((x / 0, y), "infinite"),
        ((x[:, :1], y), "2 columns"),
        ((x, y[:3]), "y must have shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.loss(*batch)
    assert model.statistics.moments.n_rows == 9
    with pytest.raises(ValueError, match=r"\[1\] were never observed"):
        model.coefficients()


@pytest.mark.parametrize("blocks", [False, True])
def test_compiled_recursion_follows_the_gradient_of_the_loss(blocks):
    x, y = (torch.from_numpy(part) for part in gaussian_rows(150, blocks=blocks))
    y = torch.stack([y, -y.square()], 1)
    state = DebiasedSGD.start(4, 2).updated(x, y, penalty=0.1, seed=3)

    centre, scale = state.moments.standardization()
    rows, rates = (torch.cat([x, y], 1) - centre) / scale, state.moments.rates[:4, :4]
    own = rates.diagonal()
    rates = rates if blocks else own.outer(own).diagonal_scatter(own)
    noise, weight, iterates = gradient_noise(rates), torch.zeros(2, 4).double(), []
    for count, row in enumerate(rows[torch.randperm(150, generator=torch.manual_seed(3))]):
        step = min(0.25 / 4, falling_step(noise, 4, count))
        gradient = torch.func.grad(debiased_loss, 2)(row[None, :4], row[None, 4:], weight, 0, rates)
        weight = weight - min(step, 1 / (row[:4] ** 2 / own).nansum()) * own * gradient
        weight = weight / (1 + step * (0.1 * own + step * noise / 4))
        iterates.append((count + 1) * weight)
        weight = weight.renorm(2, 0, (1 + step * count) ** 0.5)
    assert_close(state.iterate, weight)
    assert_close(state.average, sum(iterates) / sum(range(151)))
