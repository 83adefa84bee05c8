"""The simulated GPU refuses what CUDA refuses, and allows what it allows."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.accelerator import simulated_gpu

HOST, INDEX = torch.arange(3.0), torch.tensor([2, 0])
MISTAKES = {
    "sum": (lambda x: x + HOST, "same device"),
    "stack with a scalar": (lambda x: torch.stack([x[0], HOST[0]]), "same device"),
    "update of a CPU scalar": (lambda x: torch.zeros(()).add_(x[0]), "same device"),
    "device index": (lambda x: HOST[x.long()], "same device"),
    "device mask": (lambda x: HOST[x > 0], "same device"),
    "index_select": (lambda x: x.index_select(0, INDEX), "same device"),
    "indexed write": (lambda x: x.index_put((INDEX,), HOST[:2]), "same device"),
    "numpy": (lambda x: x.numpy(), "NumPy"),
    "asarray": (np.asarray, "NumPy"),
    "factory": (lambda x: torch.rand(2, device=x.device, generator=torch.Generator()), "generator"),
    "draw": (lambda x: x.exponential_(generator=torch.Generator()), "generator"),
    "integer product": (lambda x: x.long() @ x.long(), "no kernel"),
}
ALLOWED = {
    "CPU scalar": lambda x: HOST[1] * x,
    "CPU index": lambda x: x[INDEX] + x[[0, 1]],
    "copy": lambda x: x.clone().copy_(HOST + 1),
    "factories": lambda x: torch.tensor([1.0, 2, 3], device=x.device) + x.new_ones(3),
    "view": lambda x: (x[1:].mul_(2), x.unsqueeze_(0))[1],
    "conjugate": lambda x: (x * 1j).conj() * x + (x * 1j).conj().imag,
    "deep copy": lambda x: copy.deepcopy(x).add_(1) + x,
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("name", MISTAKES)
def test_refuses(name, inference, gpu):
    mistake, message = MISTAKES[name]
    message = None if gpu.type == "cuda" else message  # which has its own words
    with torch.inference_mode(inference), pytest.raises((RuntimeError, TypeError), match=message):
        mistake(HOST.to(gpu))


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("name", ALLOWED)
def test_allows(name, inference, gpu):
    with torch.inference_mode(inference):
        result = ALLOWED[name](HOST.to(gpu))
        assert result.device == gpu
        assert not result.is_cpu
        np.testing.assert_array_equal(result.numpy(force=True), ALLOWED[name](HOST.clone()))


def test_trains_as_a_cpu_does(gpu):
    layers = [nn.Linear(3, 1)]
    layers.append(copy.deepcopy(layers[0]).to(gpu))
    for layer in layers:
        optimizer = torch.optim.AdamW(layer.parameters(), 0.1, fused=True)
        with torch.autocast(layer.weight.device.type, enabled=False):
            layer(HOST.to(layer.weight.device)).sum().backward()
        optimizer.step()
    assert_close(layers[1].weight.cpu(), layers[0].weight)


def test_leaves_nothing_behind():
    with simulated_gpu() as gpu:
        HOST.to(gpu)
    with pytest.raises(RuntimeError):
        HOST.to(gpu)
    with pytest.raises(RuntimeError):
        torch.autocast(gpu.type)
