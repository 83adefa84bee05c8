import pandas as pd
import pytest
import torch
from torch.testing import assert_close

from tests.online.streams import gaussian_rows
from torchhdr.online import moments_cpu
from torchhdr.online.moments import Moments, sum_rows


def tensors(n_rows, **options):
    x, y = gaussian_rows(n_rows, **options)
    return torch.from_numpy(x), torch.from_numpy(y)[:, None]


def test_batches_of_any_size_give_the_pairwise_statistics_of_pandas(device):
    x, y = tensors(500)
    x[:40, 1] = torch.nan
    frame = pd.DataFrame(torch.cat([x, y], 1).numpy())
    moments = Moments.empty(5, device=device)
    for batch in zip(
        *(part.to(device).split([1, 2, 297, 200]) for part in (x + 1e7, y)), strict=True
    ):
        moments = moments.updated(*batch)
    centre, scale = (part.cpu() for part in moments.standardization())
    assert_close(centre[:4] - 1e7, x.nanmean(0))
    assert_close(scale, torch.tensor(frame.std(ddof=0).to_numpy()))
    assert_close(moments.correlation().cpu(), torch.tensor(frame.corr().to_numpy()))
    z = torch.tensor(((frame - frame.mean()) / frame.std(ddof=0)).to_numpy())
    assert_close(moments.second_moments().cpu(), (z[:, :, None] * z[:, None]).nanmean(0))


@pytest.mark.parametrize("with_pairs", [True, False])
@pytest.mark.parametrize("n_features", [3, 21])
def test_compiled_sums_match_tensor_operations(n_features, with_pairs):
    x, y = torch.randn(5003, n_features).double(), torch.randn(5003, 2).double()
    x[torch.rand_like(x) < 0.3] = torch.nan
    origin = torch.randn(n_features + 2).double()
    expected = sum_rows(x, y, origin, with_pairs)
    assert_close(moments_cpu.sum_rows(x, y, origin, with_pairs), expected)


def test_masks_are_found_dependent_only_when_they_are():
    assert not any(Moments.of(*tensors(300, seed=i)).masks_are_dependent() for i in range(20))
    assert not Moments.of(*tensors(300, missing=0)).masks_are_dependent()
    assert Moments.of(*tensors(300, blocks=True)).masks_are_dependent()
