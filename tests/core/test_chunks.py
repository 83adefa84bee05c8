import pytest
import torch
from torch.testing import assert_close

from torchhdr.core.chunks import map_rows


@pytest.mark.parametrize("size", [0, 3, 7, 99])
@pytest.mark.parametrize("n_rows", [0, 7])
def test_chunks_give_the_values_and_gradients_of_the_whole(size, n_rows):
    x = torch.randn(n_rows, 2, requires_grad=True)
    with torch.no_grad():
        assert_close(map_rows(torch.sin, x, size), x.sin())
    map_rows(torch.sin, x, size).sum().backward()
    assert_close(x.grad, x.cos())
