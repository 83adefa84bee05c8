import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, TensorDataset

import torchhdr
from tests.impute.simulate import simulate
from torchhdr import LowRankImputer, PPCAImputer, PPCALayer
from torchhdr.lightning import TreeMLP

DATA = simulate(600, 5, n_masked=2, rank=1)


def as_table(numbers):
    frame = pd.DataFrame(numbers.numpy(), columns=["income", "debt", "age", "rent", "size"])
    frame.insert(0, "town", np.where(frame.age > frame.age.median(), "old", "new"))
    frame.insert(0, "id", [f"row-{i}" for i in range(len(frame))])
    return frame


TRUTH, HOLES = as_table(DATA.truth), as_table(DATA.x)
HOLES.loc[::10, "town"] = None


@pytest.fixture(scope="module", params=[LowRankImputer, PPCAImputer])
def imputer(request):
    return request.param(mnar_columns=["debt", 2]).set_output(transform="pandas").fit(HOLES)


def test_columns_by_name_or_position_are_corrected_among_text(imputer):
    filled = imputer.transform(HOLES.iloc[:, ::-1])
    assert ((filled == HOLES) | HOLES.isna()).all(axis=None)
    assert (filled.town == TRUTH.town)[::10].mean() > 0.8
    assert np.isnan(imputer.mean_[:2]).all()
    for place, name in [(2, "income"), (3, "debt")]:
        bias = abs(HOLES[name].mean() - TRUTH[name].mean())
        assert abs(filled[name].mean() - TRUTH[name].mean()) < 0.25 * bias
        assert abs(imputer.mean_[place] - TRUTH[name].mean()) < 0.25 * bias


def test_saved_imputer_fills_draws_and_reports_the_same(imputer, tmp_path):
    imputer.save(tmp_path / "imputer")
    loaded = torchhdr.load(tmp_path / "imputer").set_output(transform="pandas")
    pd.testing.assert_frame_equal(loaded.transform(HOLES), imputer.transform(HOLES))
    pd.testing.assert_frame_equal(loaded.draw(HOLES, 1), imputer.draw(HOLES, 1))
    np.testing.assert_array_equal(loaded.mean_, imputer.mean_)


def test_slopes_and_penalty_are_reported():
    imputer = LowRankImputer(mnar_columns="debt").fit(HOLES)
    assert np.flatnonzero(np.isfinite(imputer.slopes_)).tolist() == [3]
    assert imputer.slopes_[3] < 0
    chosen = LowRankImputer().fit(DATA.x)
    again = LowRankImputer(penalty=chosen.penalty_).fit(DATA.x)
    change = again.transform(DATA.x) - chosen.transform(DATA.x)
    assert abs(change / DATA.truth.std(0).numpy()).max() < 0.02  # two starts, one tolerance
    assert LowRankImputer(penalty=20.0, mnar_columns=[0]).fit(DATA.x).rank_ == 1


def test_covariance_is_reported_for_the_numbers():
    imputer = PPCAImputer(rank=1, mnar_columns=[0, 1]).fit(DATA.x)
    scale = DATA.truth.std(0).numpy()
    assert imputer.loadings_.shape == (5, imputer.rank_) == (5, 1)
    assert abs((imputer.covariance_ - DATA.covariance.numpy()) / np.outer(scale, scale)).max() < 0.3


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (["wage", 7], r"\['wage', 7\], which the table lacks"),
        ([True], r"\[True\], which the table lacks"),
        (["id"], r"\['id'\] hold none"),
        (["town"], r"\['town'\] hold labels"),
    ],
)
def test_refusals_name_the_column_and_keep_the_fit(imputer, columns, message):
    before, listed = imputer.transform(HOLES), imputer.mnar_columns
    with pytest.raises(ValueError, match=message):
        imputer.set_params(mnar_columns=columns).fit(HOLES)
    pd.testing.assert_frame_equal(imputer.set_params(mnar_columns=listed).transform(HOLES), before)


def test_layer_stands_before_a_tree_mlp():
    layer = PPCALayer(5, mnar_columns=[0, 1])
    y = (DATA.truth[:, 0] > DATA.truth[:, 0].median()).float()
    loader = DataLoader(TensorDataset(DATA.x.float(), y), batch_size=200)
    model = TreeMLP("binary", input_module=layer)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(max_epochs=1, accelerator="cpu", **quiet).fit(model, loader)
    assert layer.fitted
    assert layer.adjustments.any()
    assert torch.isfinite(model(DATA.x.float())).all()


def test_a_vanishing_noise_fills_a_table_of_exact_rank():
    source = np.random.default_rng(0).normal(size=(300, 2))
    truth = 10 + source @ [[1.0, 0.0, 2.0, 1.0, -1.0], [0.0, 3.0, 1.0, -1.0, -2.0]]
    x = truth.copy()
    x[truth[:, 0] > 10.5, 0] = np.nan
    imputer = PPCAImputer(2, mnar_columns=[0], noise=1e-12).fit(x)
    np.testing.assert_allclose(imputer.transform(x), truth, atol=0.05)
    assert imputer.transform(np.array([[11.0] + [np.nan] * 4]))[0, 2] == pytest.approx(12, abs=0.3)
