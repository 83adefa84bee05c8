import pytest
import torch
from sklearn.linear_model import LogisticRegression

from torchhdr.impute import masks

Z = torch.randn(6000, 7, generator=torch.Generator().manual_seed(1))
X = Z * torch.logspace(-3, 3, 7) + 50


def slopes(mask, column):
    return torch.tensor(LogisticRegression().fit(Z, mask[:, column]).coef_[0])


@pytest.mark.parametrize("name", ["mcar", "mnar_logistic", "mnar_self_masking", "mnar_quantile"])
def test_every_column_goes_missing_at_the_rate(name):
    mask = getattr(masks, name)(X, 0.3)
    assert (mask.float().mean(0) - 0.3).abs().max() < 0.025
    assert torch.equal(mask, getattr(masks, name)(X, 0.3))
    assert not torch.equal(mask, getattr(masks, name)(X, 0.3, seed=1))


def test_mar_depends_on_complete_columns_alone():
    mask = masks.mar(X, 0.3)
    complete = ~mask.any(0)
    assert complete.sum() == 2
    assert mask[:, ~complete].float().mean() == pytest.approx(0.3, abs=0.01)
    for column in (~complete).nonzero().flatten():
        assert slopes(mask, column)[complete].norm() == pytest.approx(1, abs=0.15)
        assert slopes(mask, column)[~complete].abs().max() < 0.12


def test_self_masking_depends_on_the_cell_alone():
    found = torch.stack([slopes(masks.mnar_self_masking(X, 0.3), j) for j in range(7)])
    assert (found.abs() - torch.eye(7)).abs().max() < 0.15


def test_quantile_spares_the_middle():
    assert Z[masks.mnar_quantile(X, 0.3)].abs().min() > 0.6
    with pytest.raises(ValueError, match="quantile must"):
        masks.mnar_quantile(X, 0.6)
