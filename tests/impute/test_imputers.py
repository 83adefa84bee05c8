"""What every imputer promises."""

import pytest
import torch
from torch.testing import assert_close

from torchhdr import RoundRobinLayer, SinkhornLayer, sinkhorn_impute
from torchhdr.impute.masks import mcar

IMPUTERS = {
    "layer": lambda x, **o: SinkhornLayer(x.shape[1], **o).fit(x, n_steps=20)(x).detach(),
    "linear": lambda x, **o: RoundRobinLayer(x.shape[1], n_cycles=3, **o).fit(x)(x).detach(),
    "mlp": lambda x, **o: (
        RoundRobinLayer(x.shape[1], model="mlp", n_cycles=3, **o).fit(x)(x).detach()
    ),
    "whitened": sinkhorn_impute,
    "paper": lambda x, **o: sinkhorn_impute(
        x, variant="paper", n_steps=100, batch_size=32, learning_rate=0.05, **o
    ),
}


@pytest.fixture(params=IMPUTERS)
def impute(request):
    return IMPUTERS[request.param]


def correlated(n_rows=200, n_columns=4):
    return torch.randn(n_rows, 1) + 0.3 * torch.randn(n_rows, n_columns)


def punch(x):
    return x.masked_fill(mcar(x, 0.2), torch.nan)


def test_beats_the_mean_in_any_units_and_keeps_what_was_observed(impute, device):
    units, origin = torch.tensor([1e-6, 1, 1e5, 1]).double(), torch.tensor([0, -5, 0, 1e9]).double()
    truth = (correlated().double() * units + origin).to(device)
    x = punch(truth)
    before, state = x.clone(), torch.get_rng_state()
    filled, missing = impute(x), x.isnan()
    assert ((filled - truth).cpu() / units)[missing.cpu()].square().mean() < 0.6
    assert torch.equal(filled[~missing], x[~missing])
    assert (filled >= x.nan_to_num(torch.inf).amin(0)).all()
    assert (filled <= x.nan_to_num(-torch.inf).amax(0)).all()
    assert_close(x, before, equal_nan=True, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), state)


def test_labels_and_integers_come_back_valid(impute):
    truth = correlated()
    truth[:, 0] = torch.tensor([70.0, 5.0, 0.25])[
        torch.bucketize(truth[:, 0].contiguous(), torch.tensor([-0.5, 0.5]))
    ]
    truth[:, 1] = (3 * truth[:, 1]).round()
    x = punch(truth)
    filled = impute(x, categorical=[0], integer=[1])
    assert set(filled[:, 0].tolist()) == {70.0, 5.0, 0.25}
    assert (filled == truth)[x[:, 0].isnan(), 0].float().mean() > 0.5
    assert torch.equal(filled[:, 1], filled[:, 1].round())


@pytest.mark.parametrize(
    "case",
    ["empty column", "empty row", "all empty", "complete", "one row", "identical", "one column"],
)
def test_awkward_tables(impute, case):
    x = punch(correlated(12))
    x = {
        "empty column": x.index_fill(1, torch.tensor(2), torch.nan),
        "empty row": x.index_fill(0, torch.tensor(2), torch.nan),
        "all empty": torch.full_like(x, torch.nan),
        "complete": correlated(12),
        "one row": torch.tensor([[1.0, torch.nan, 3.0]]),
        "identical": punch(torch.full((12, 3), 0.1)),
        "one column": x[:, :1],
    }[case]
    filled = impute(x)
    assert filled.shape == x.shape
    assert filled.isfinite().all()
    assert torch.equal(filled[~x.isnan()], x[~x.isnan()])
    assert not filled[:, x.isnan().all(0)].any()
    if case == "identical":
        assert (filled == 0.1).all()


@pytest.mark.parametrize("name", ["layer", "whitened"])
def test_three_hundred_columns(name):
    truth = correlated(100, 300)
    x = punch(truth)
    assert (IMPUTERS[name](x) - truth)[x.isnan()].square().mean() < 0.25


def test_infinity_names_its_column(impute):
    x = punch(correlated())
    x[3, 2] = -torch.inf
    with pytest.raises(ValueError, match=r"Columns \[2\] hold infinite"):
        impute(x)


@pytest.mark.parametrize("cls", [SinkhornLayer, RoundRobinLayer])
def test_new_rows_may_have_holes_where_training_had_none(cls):
    layer, truth = cls(4).fit(correlated(), n_steps=5), correlated()
    x = punch(truth)
    assert (layer(x) - truth)[x.isnan()].square().mean() < 0.3
    reloaded = cls(4)
    reloaded.load_state_dict(layer.state_dict())
    assert torch.equal(reloaded(x), layer(x))
    layer.loss(x).backward()
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())
