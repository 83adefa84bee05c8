import math

import pytest
import torch

import torchhdr
from torchhdr.core.checks import check_no_infinity

X = torch.rand(30, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: torchhdr.SinkhornLayer(3, bank_size=2.5), "bank_size must be a positive integer"),
        (lambda: torchhdr.SinkhornLayer(3).fit(X, n_steps=-1), "n_steps must be a positive int"),
        (lambda: torchhdr.SinkhornLayer(3, momentum=2), "momentum must be between 0 and 1"),
        (lambda: torchhdr.sinkhorn_impute(X, learning_rate=math.inf), "positive and finite"),
        (lambda: torchhdr.GaussianSMPHead(noise="1"), "noise must be positive and finite; got '1'"),
        (lambda: torchhdr.TreeMLPRegressor(max_epochs=1.5).fit(X, X[:, 0]), "max_epochs must be"),
        (lambda: torchhdr.TreeMLPRegressor(time_limit=math.nan).fit(X, X[:, 0]), "time_limit must"),
    ],
)
def test_an_option_out_of_range_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_infinities_are_found_though_they_cancel_and_an_overflowing_sum_is_none():
    check_no_infinity(torch.full((4, 2), 3e38))
    with pytest.raises(ValueError, match=r"Columns \[0, 2\]"):
        check_no_infinity(torch.tensor([[math.inf, math.nan, -math.inf]]))
