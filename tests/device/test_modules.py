"""Every public module gives the CPU's answers on a simulated GPU."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from tests.contract.cases import collect
from tests.contract.test_modules import assert_near
from torchhdr import RoundRobinLayer

# The contract's fifteen cycles would take long on the simulator.
one_cycle = partial(RoundRobinLayer, 4, n_cycles=1)
_SHORT = {"fit": lambda x: one_cycle().fit(x, n_steps=2), "empty": one_cycle}
CASES = [replace(c, **_SHORT) if c.name == "RoundRobinLayer" else c for c in collect("MODULES")]


@pytest.fixture(scope="module", params=CASES, ids=lambda case: case.name)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def module(case):
    return case.fit(case.x).eval()


@pytest.fixture(scope="module")
def expected(case, module):
    return case.call(module, case.x).detach()


def test_fits_where_the_data_is_and_moves_to_the_cpu(case, expected, place):
    fitted = case.fit(case.x.to(place)).eval()
    result = case.call(fitted, case.x.to(place))
    assert result.device == place
    assert_near(result, expected, 1e-2)
    assert_near(case.call(fitted.cpu(), case.x), expected, 1e-2)


def gradients(case, module, device):
    module, x = copy.deepcopy(module).to(device), case.x.to(device, copy=True).requires_grad_()
    result = case.call(module, x)
    if result.requires_grad:
        result.square().mean().backward()
    return [result.detach(), x.grad, *(parameter.grad for parameter in module.parameters())]


def test_moves_to_the_gpu_and_gives_the_same_gradients(case, module, gpu):
    both = gradients(case, module, gpu), gradients(case, module, "cpu")
    for actual, wanted in zip(*both, strict=True):
        assert (actual is None) == (wanted is None)
        if wanted is not None and wanted.numel():
            assert_close(actual.cpu(), wanted, rtol=0, atol=1e-3 * float(wanted.abs().max()) + 1e-6)


def test_an_empty_module_loads_on_the_gpu(case, module, expected, gpu):
    loaded = case.empty().to(gpu).eval()
    loaded.load_state_dict(module.state_dict())
    with torch.inference_mode():
        assert_near(case.call(loaded, case.x.to(gpu)), expected, 1e-3)
