import copy
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from torchhdr import SinkhornLayer
from torchhdr.impute.masks import mcar


def curve(n_rows):
    """Columns that depend on each other, but not linearly."""
    t = 4 * torch.rand(n_rows, 1) - 2
    truth = torch.cat([t, t.square(), (3 * t).cos(), t.abs()], 1) + 0.05 * torch.randn(n_rows, 4)
    return truth, truth.masked_fill(mcar(truth, 0.2, seed=n_rows), torch.nan)


def error(layer, truth, x):
    return (layer(x) - truth)[:, 1:][x[:, 1:].isnan()].square().mean()


@pytest.fixture(scope="module")
def fitted():
    torch.manual_seed(0)
    return SinkhornLayer(4).fit(curve(600)[1]).eval()


def test_learns_what_a_gaussian_cannot(fitted):
    truth, x = curve(300)
    gaussian = copy.deepcopy(fitted)
    for name in ("mix", "column_mix", "gate_out"):
        getattr(gaussian.attention, name).data.zero_()
    assert error(fitted, truth, x) < 0.25 * error(gaussian, truth, x)


def test_row_does_not_depend_on_its_batch(fitted):
    x = curve(1500)[1]
    together = fitted(x)
    assert_close(torch.stack([fitted(row) for row in x[-20:]]), together[-20:], atol=2e-3, rtol=0)
    assert_close(fitted(x.view(30, 50, 4)), together.view(30, 50, 4))
    assert fitted(x[:0]).shape == (0, 4)


def test_gradients_match_finite_differences(fitted):
    layer = copy.deepcopy(fitted).double()
    layer.codec.clamp = False
    truth, x = curve(10)
    assert torch.autograd.gradcheck(
        lambda values: layer(values.masked_fill(x.isnan(), torch.nan)),
        truth.double().requires_grad_(),
    )


def test_gradients_reach_every_parameter_and_the_layers_before(fitted):
    before, layer, (truth, x) = nn.Linear(4, 4), copy.deepcopy(fitted), curve(50)
    layer(before(truth).masked_fill(x.isnan(), torch.nan))[x.isnan()].square().sum().backward()
    for parameter in (*before.parameters(), *layer.parameters()):
        assert parameter.grad.isfinite().all()
        assert parameter.grad.any()


def test_mask_is_appended_and_odd_values_pass_bit_for_bit():
    x = torch.tensor([[-0.0, 1e-42, torch.nan, 3e38]])
    output = SinkhornLayer(4, append_mask=True).fit(curve(50)[1], n_steps=0)(x).detach()
    assert torch.equal(output[:, [0, 1, 3]].view(torch.int32), x[:, [0, 1, 3]].view(torch.int32))
    assert output[0, 4:].tolist() == [0, 0, 1, 0]
    assert output.isfinite().all()


def test_row_is_not_its_own_donor_in_the_loss():
    noise = torch.randn(300, 4)
    layer = SinkhornLayer(4, sinkhorn_weight=0).fit(noise)
    # Half the squared error of guessing 0 is 0.5; a row that found itself would score near 0.
    assert torch.stack([layer.loss(noise) for _ in range(10)]).mean() > 0.42


def test_unfitted_layer_follows_drift_and_stops_in_eval_mode():
    layer = SinkhornLayer(4, bank_size=512)
    optimizer = torch.optim.AdamW(layer.parameter_groups(0.03))
    for step in range(160):
        scale, shift = (1, 1000) if step < 40 else (3, 1010)
        x = scale * curve(60 + step % 7)[1] + shift
        filled = layer(x)
        assert (filled - shift).abs().max() < 30
        optimizer.zero_grad()
        (layer.loss(x) + 0 * filled.sum()).backward()
        optimizer.step()
    truth, x = (3 * part + 1010 for part in curve(300))
    state = copy.deepcopy(layer.eval().state_dict())
    assert error(layer, truth, x) < 0.1 * truth[:, 1:].var(0).mean()
    assert_close(layer.state_dict(), state, atol=0, rtol=0, equal_nan=True)


def test_fitted_layer_keeps_its_bank_and_its_optimizer(fitted):
    layer = SinkhornLayer(4, bank_size=100)
    parameters = list(layer.parameters())
    bank = layer.fit(curve(3000)[1], n_steps=3).bank.clone()
    layer.train()(curve(50)[1])
    assert bank.shape == (100, 4)
    assert torch.equal(layer.bank, bank)
    assert all(a is b for a, b in zip(layer.parameters(), parameters, strict=True))


def test_draws_land_on_both_branches_where_the_mean_falls_between(fitted):
    x = torch.tensor([[torch.nan, 2.25, -0.21, 1.5]]).expand(200, -1)
    assert fitted(x)[0, 0].abs() < 1
    draws = fitted.draw(x, generator=torch.Generator().manual_seed(0))
    assert ((draws[:, 0].abs() - 1.5).abs() < 0.25).float().mean() > 0.9
    assert 0.2 < (draws[:, 0] > 0).float().mean() < 0.8
    assert torch.equal(draws[:, 1:], x[:, 1:])
    assert torch.equal(draws, fitted.draw(x, generator=torch.Generator().manual_seed(0)))


def test_reloads_into_a_layer_of_any_size():
    x = curve(100)[1].double()
    x[:, 0] = x[:, 0].round()
    layer, file = (
        SinkhornLayer(4, categorical=[0], append_mask=True).fit(x, n_steps=3),
        io.BytesIO(),
    )
    torch.save(nn.Sequential(layer).state_dict(), file)
    file.seek(0)
    other = nn.Sequential(SinkhornLayer(1))
    other.load_state_dict(torch.load(file, weights_only=True))
    assert torch.equal(other(x), layer(x))


def test_exports_with_any_batch_and_any_holes(fitted):
    x = curve(40)[1]
    program = torch.export.export(fitted, (x[:9],), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    assert not any("nonzero" in str(node.target) for node in program.graph.nodes)
    assert_close(program.module()(x), fitted(x), atol=2e-3, rtol=0)


def test_autocast_and_inference_mode_change_nothing(fitted):
    x, fresh = curve(40)[1], SinkhornLayer(4)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        filled = fitted(x)
        assert fitted(x.bfloat16()).dtype == torch.bfloat16
        assert fresh.fit(x, n_steps=3)(x).isfinite().all()
    assert_close(filled, fitted(x), atol=1e-3, rtol=0)
