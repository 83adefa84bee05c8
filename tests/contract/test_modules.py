"""What every public nn.Module promises."""

import copy
import io

import pytest
import torch
from torch import nn

from tests.contract.cases import collect
from tests.contract.state import leaves_global_state_alone

CASES = collect("MODULES")


@pytest.fixture(scope="module", params=CASES, ids=lambda case: case.name)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def module(case):
    return case.fit(case.x).eval()


@pytest.fixture(scope="module")
def expected(case, module):
    with torch.no_grad():
        result = case.call(module, case.x)
    assert result.isfinite().all()
    return result


def assert_near(actual, expected, share=1e-4):
    """Compare within a share of each column's size."""
    assert actual.shape == expected.shape
    size = expected.abs().amax(0) + 1e-3 * expected.abs().max()
    assert ((actual.detach().cpu() - expected).abs() / size).max() <= share


def test_reloads_on_a_cpu_without_data_inside_another_module(case, device):
    fitted, file = case.fit(case.x.to(device)).eval(), io.BytesIO()
    torch.save(nn.Sequential(fitted).state_dict(), file)
    file.seek(0)
    outer = nn.Sequential(case.empty()).eval()
    outer.load_state_dict(torch.load(file, "cpu", weights_only=True))
    expected = case.call(fitted, case.x.to(device)).detach().cpu()
    assert_near(case.call(outer[0], case.x), expected, 0 if device.type == "cpu" else 1e-3)


def test_deep_copy_is_the_same_and_shares_nothing(case, module, expected):
    twin = copy.deepcopy(module)
    assert_near(case.call(twin, case.x), expected, 1e-6)
    for tensor in twin.state_dict().values():
        tensor.zero_()
    assert_near(case.call(module, case.x), expected, 1e-6)


def test_float64(case, module, expected):
    result = case.call(copy.deepcopy(module).double(), case.x.double())
    assert result.dtype == torch.float64
    assert_near(result, expected, 1e-3)


def test_bfloat16_autocast(case, module, expected):
    with torch.autocast("cpu", torch.bfloat16):
        assert_near(case.call(module, case.x), expected, 0.05)  # 8 bits, over several layers


def test_one_row_in_inference_mode(case, module, expected):
    with torch.inference_mode():
        rows = [case.call(module, row) for row in case.x[:12].split(1)]
    assert_near(torch.cat([*rows, expected[12:]]), expected, 1e-3)


def test_same_seed_same_result_and_no_side_effects(case, expected):
    torch.manual_seed(1234)
    x = case.x.clone()
    with leaves_global_state_alone():
        result = case.call(case.fit(x).eval(), x)
    assert_near(result, expected, 1e-6)
    torch.testing.assert_close(x, case.x, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("traceable", [c for c in CASES if c.traceable], ids=lambda c: c.name)
def test_traces_into_one_graph_for_any_batch(traceable):
    module, x = traceable.fit(traceable.x).eval(), traceable.x
    expected = module(x).detach()
    program = torch.export.export(module, (x[:9],), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    assert_near(program.module()(x), expected, 1e-3)
    torch.compiler.reset()
    assert_near(torch.compile(module, fullgraph=True, backend="aot_eager")(x), expected, 1e-3)
