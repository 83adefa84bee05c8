import numpy as np
import torch
from sklearn.linear_model import Ridge, RidgeCV
from torch.testing import assert_close

from torchhdr.online.group_ridge import GroupRidge
from torchhdr.online.patterns import number_patterns


def test_batched_ridges_and_their_left_out_errors_match_scikit_learn(device):
    group = torch.tensor([0] * 3 + [1] * 70 + [2] * 11)[torch.randperm(84)]
    x, y, penalties = torch.randn(84, 4).double(), torch.randn(84, 2).double(), [0.5, 20.0]
    ridge, errors = GroupRidge(x.to(device), y.to(device), group.to(device)), 0
    weights = ridge.solve(torch.tensor(penalties, device=device)).cpu()
    for i in range(3):
        rows = x[group == i].numpy(), y[group == i].numpy()
        expected = Ridge(np.array(penalties), fit_intercept=False).fit(*rows).coef_
        assert_close(weights[i].numpy(), expected.T)
        peer = RidgeCV(penalties, fit_intercept=False, store_cv_results=True).fit(*rows)
        errors += peer.cv_results_.sum(0).T
    ours = ridge.leave_one_out_errors(torch.tensor(penalties, device=device))
    assert_close(ours.numpy(force=True), errors)


def test_wide_masks_are_numbered_as_sorting_them_would(device):
    missing = torch.rand(300, 150) < 0.005
    expected = missing.unique(dim=0, return_inverse=True)[1]
    assert torch.equal(number_patterns(missing.to(device)).cpu(), expected)
