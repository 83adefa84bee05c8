import torch
from scipy import stats

from torchhdr.core.folds import folds_from_ids, ids_from_values


def test_ids_give_even_folds_that_follow_no_period():
    ids = torch.arange(16_000)
    fold = folds_from_ids(ids, 16)
    assert fold.bincount().tolist() == [1000] * 16
    assert stats.chisquare(fold[::16].bincount()).pvalue > 0.001


def test_values_give_even_folds_whatever_the_batch():
    x = torch.cartesian_prod(*[torch.arange(-10.0, 10)] * 3)
    x[x == 3] = torch.nan
    ids = ids_from_values(x)
    assert stats.chisquare(folds_from_ids(ids, 16).bincount()).pvalue > 0.001
    assert torch.equal(ids_from_values(x.double().flip(0)[:50]), ids.flip(0)[:50])
