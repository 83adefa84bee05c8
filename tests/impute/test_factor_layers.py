import copy
import io

import pytest
import torch
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer
from torch.testing import assert_close

from tests.impute.simulate import simulate
from torchhdr import LowRankLayer, PPCALayer
from torchhdr.impute import low_rank
from torchhdr.impute.soft_impute import soft_impute

DATA, MASKED = simulate(1500), [0, 1, 2]
TRAIN, NEW = slice(800), slice(800, None)
both = pytest.mark.parametrize("cls", [LowRankLayer, PPCALayer])


@pytest.fixture(scope="module", params=[LowRankLayer, PPCALayer])
def layer(request):
    return request.param(8, mnar_columns=MASKED).fit(DATA.x[TRAIN]).eval()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_error_is_well_below_that_of_iterative_imputer(layer):
    peer = torch.tensor(IterativeImputer().fit(DATA.x[TRAIN]).transform(DATA.x))
    for rows in (TRAIN, NEW):
        assert DATA.error(layer(DATA.x[rows]), rows) < 0.6 * DATA.error(peer[rows], rows)


def test_estimates_are_in_the_columns_units(layer):
    estimates, scale = layer.estimates(), DATA.truth.std(0)
    bias = (DATA.x.nanmean(0) - DATA.truth.mean(0))[MASKED].abs()
    assert ((estimates.mean - DATA.truth[TRAIN].mean(0))[MASKED].abs() < 0.2 * bias).all()
    assert ((estimates.covariance - DATA.covariance) / scale.outer(scale)).abs().max() < 0.3


def test_slopes_and_their_directions_are_found(device):
    layer = LowRankLayer(8, mnar_columns=MASKED).fit(DATA.x.to(device))
    assert_close(layer.slopes.cpu(), DATA.slopes, atol=0, rtol=0.3)


def test_columns_that_are_never_seen_together_are_still_filled():
    data = simulate(300, n_masked=6, rank=1, slope=50.0, noise=0.05)
    assert data.error(LowRankLayer(8, mnar_columns=range(6)).fit(data.x)(data.x)) < 0.01


def test_ppca_finds_rank_and_noise(device):
    data = simulate(20_000)
    estimates = PPCALayer(8, mnar_columns=MASKED).fit(data.x.to(device)).estimates()
    assert estimates.loadings.shape == (8, 2)
    assert_close(estimates.noise_variance.sqrt().cpu(), data.noise, atol=0, rtol=0.1)


def test_given_rank_and_noise_are_kept():
    estimates = PPCALayer(8, rank=3, noise=0.2, mnar_columns=MASKED).fit(DATA.x).estimates()
    assert estimates.loadings.shape == (8, 3)
    assert_close(estimates.noise_variance.float(), torch.full((8,), 0.04))


def test_skew_is_not_taken_for_a_lost_tail():
    truth = (DATA.truth[TRAIN] / DATA.truth.std(0)).exp()
    x = truth.masked_fill(torch.rand(truth.shape) < 0.3, torch.nan)
    layer = LowRankLayer(8, mnar_columns=MASKED).fit(x)
    assert (layer.slopes * truth.std(0)[MASKED]).abs().max() < 0.4


@both
def test_only_listed_columns_leave_their_observed_range(cls):
    x = DATA.truth[TRAIN].clone()
    limit = x[:, 0].median()
    x[x[:, 0] > limit, 0] = torch.nan
    layer = cls(8, mnar_columns=[0]).fit(x)
    assert (layer(x)[x[:, 0].isnan(), 0] > limit).double().mean() > 0.9
    far = (100 * DATA.truth[:1]).index_fill(1, torch.tensor(7), torch.nan)
    assert x[:, 7].min() <= layer(far)[0, 7] <= x[:, 7].max()


@pytest.mark.parametrize("mask_model", [None, "gaussian", "bernoulli"])
@pytest.mark.parametrize("n_rows", [6, 60])
def test_training_rows_get_soft_imputes_own_values(mask_model, n_rows, monkeypatch):
    solutions = []

    def solve_precisely(*arguments, **options):
        solutions.append(soft_impute(*arguments, **options, tolerance=1e-8))
        return solutions[-1]

    monkeypatch.setattr(low_rank, "soft_impute", solve_precisely)
    monkeypatch.setattr(low_rank, "sample_for_fitting", lambda x, *_: x)
    x = DATA.x[:n_rows]
    layer = LowRankLayer(8, penalty=1.5, mask_model=mask_model, clamp=False).double().fit(x)
    filled = layer.codec.encode(layer(x))
    assert_close(filled[x.isnan()], solutions[-1].solution[:, :8][x.isnan()], atol=1e-5, rtol=0)


def test_penalty_is_for_the_whole_table_even_if_rows_are_sampled():
    x = simulate(30_000, 4, n_masked=0, mcar=0.2).x
    layer = LowRankLayer(4, penalty=100.0, clamp=False).fit(x)
    expected = soft_impute(layer.codec.encode(x), 100.0).solution
    assert (layer.codec.encode(layer(x)) - expected)[x.isnan()].abs().mean() < 0.01


def test_penalty_too_small_to_converge_is_reported():
    with pytest.warns(UserWarning, match="Give a larger penalty"):
        LowRankLayer(8, penalty=1e-7).fit(DATA.x[:40])


def test_gradients_agree_with_finite_differences(layer):
    layer, x = copy.deepcopy(layer).double(), DATA.x[:3]

    def fill(values, adjustments):
        rows = values.masked_fill(x.isnan(), torch.nan)
        return torch.func.functional_call(layer, {"adjustments": adjustments}, rows)

    inputs = (DATA.truth[:3].clone().requires_grad_(), 0.1 * torch.randn(3, 8).double())
    assert torch.autograd.gradcheck(fill, (inputs[0], inputs[1].requires_grad_()), fast_mode=True)


def test_own_loss_mends_a_spoiled_layer_without_bringing_the_bias_back(layer):
    spoiled = copy.deepcopy(layer)
    spoiled.adjustments.data[0] = 1.2 * (-1) ** torch.arange(1, 9)
    best = DATA.error(layer(DATA.x))
    assert DATA.error(spoiled(DATA.x)) > 1.5 * best
    optimizer = torch.optim.AdamW(spoiled.parameter_groups(0.04))
    for step in range(60):
        optimizer.zero_grad()
        spoiled.loss(DATA.x[step % 4 :: 4]).backward()
        optimizer.step()
    assert DATA.error(spoiled(DATA.x)) < 1.15 * best


def test_steps_of_fit_train_the_adjustments():
    layer = PPCALayer(8).fit(DATA.x[:100], n_steps=3)
    assert layer.adjustments.abs().min() > 0
    assert not layer.fit(DATA.x[:100]).adjustments.any()


def assert_draws_spread_as_the_truth_does(layer, data):
    filled, drawn = layer(data.x), layer.draw(data.x)
    assert torch.equal(drawn[data.x.isfinite()], data.x[data.x.isfinite()])
    assert 0.7 < data._replace(truth=drawn.detach()).error(filled) / data.error(filled) < 1.3


def test_draws_are_calibrated(layer):
    assert_draws_spread_as_the_truth_does(layer, DATA)


@both
def test_draws_are_calibrated_without_self_masking(cls):
    data = simulate(600, n_masked=0, mcar=0.3)
    assert_draws_spread_as_the_truth_does(cls(8).fit(data.x), data)


def test_unfitted_layer_learns_from_training_batches(layer):
    fresh = type(layer)(8, mnar_columns=MASKED, append_mask=True)
    optimizer = torch.optim.AdamW(fresh.parameter_groups())
    for batch in DATA.x[:1024].float().split(64):
        optimizer.zero_grad()
        (fresh.loss(batch) + 0 * fresh(batch).sum()).backward()
        optimizer.step()
    assert DATA.error(fresh.eval()(DATA.x)[:, :8]) < 1.25 * DATA.error(layer(DATA.x))
    file = io.BytesIO()
    torch.save(fresh.state_dict(), file)
    loaded = type(layer)(1).eval()
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_close(loaded(DATA.x[:9]), fresh(DATA.x[:9]))


@both
@pytest.mark.parametrize("mnar_columns", [[], [0]])
def test_constant_empty_and_repeated_columns_and_empty_rows(cls, mnar_columns):
    x = DATA.x[:200].clone()
    x[:, 1], x[:, 2], x[:, 4] = 7.0, torch.nan, x[:, 3]
    x[0] = torch.nan
    layer = cls(8, mnar_columns=mnar_columns).fit(x)
    filled = layer(x)
    assert filled.isfinite().all()
    assert filled[0, 1:3].tolist() == [7.0, 0.0]
    assert layer(x[:0]).shape == (0, 8)


def test_column_that_no_pivot_follows_is_named_and_left_uncorrected():
    x = DATA.x[TRAIN].clone()
    x[:, 1] = x[torch.randperm(800), 1]
    with pytest.warns(UserWarning, match=r"Columns \[1\] have no clear slope"):
        layer = PPCALayer(8, mnar_columns=MASKED).fit(x)
    assert_close(layer.estimates().mean[1], x[:, 1].nanmean(), rtol=1e-5, atol=0)
    with pytest.raises(ValueError, match=r"Columns \[1\] have no clear slope"):
        PPCALayer(8, mnar_columns=MASKED, variant="paper").fit(x)


def test_failed_fit_leaves_the_layer_as_it_was(layer):
    layer, before = copy.deepcopy(layer), layer(DATA.x)
    with pytest.raises(ValueError, match="needs 10 observed values"):
        layer.fit(3 * DATA.x[:12])
    assert torch.equal(layer(DATA.x), before)


@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        (PPCALayer, {"mnar_columns": range(8)}, "needs 1 pivot column.*has 0"),
        (PPCALayer, {"mnar_columns": range(6), "rank": 3}, "needs 3 pivot column.*has 2"),
        (PPCALayer, {"rank": 9}, "rank is 9"),
        (PPCALayer, {"rank": 1.5}, "positive integer"),
        (PPCALayer, {"noise": 0}, "noise must be positive"),
        (PPCALayer, {"variant": "median"}, "variant must be one of"),
        (LowRankLayer, {"mnar_columns": [8]}, "positions from 0 to 7"),
        (LowRankLayer, {"mnar_columns": [True, False]}, "positions from 0 to 7"),
        (LowRankLayer, {"mnar_columns": [0], "categorical": [0]}, "hold labels"),
        (LowRankLayer, {"mnar_columns": [0], "mask_model": "gaussian"}, "alternatives"),
        (LowRankLayer, {"penalty": -1}, "penalty must be positive"),
    ],
)
def test_refusals_say_what_is_needed(cls, options, message):
    with pytest.raises(ValueError, match=message):
        cls(8, **options).fit(DATA.x[:100])


def test_the_papers_ppca_refuses_at_the_first_batch_rather_than_midway():
    layer = PPCALayer(3, mnar_columns=[0], variant="paper")
    with pytest.raises(RuntimeError, match="must be fitted"):
        layer(torch.randn(8, 3))
